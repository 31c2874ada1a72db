//! The `millrace` binary: argument parsing, wiring and output. It decides nothing about a cluster.

mod allocator;
mod broker;
mod cluster;
mod coordinator;
mod dev;
mod failure;
mod listener;
mod operator;
mod process;
mod tls;
mod values;

use std::io::Write;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use tracing::Level;

use crate::failure::Failure;

/// Event streaming for Kubernetes that speaks the Kafka protocol
#[derive(Debug, Parser)]
#[command(name = "millrace", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// How much to log to standard error: error, warn, info, debug or trace
    #[arg(long, global = true, env = "MILLRACE_LOG", default_value = "info")]
    #[arg(value_name = "LEVEL", value_parser = values::log_level, display_order = 100)]
    log_level: Level,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Run a whole cluster in this process, on loopback
    Dev(dev::Arguments),
    /// Run a coordinator, which watches the brokers and chooses leaders
    Coordinator(coordinator::Arguments),
    /// Run a broker, which stores records and serves Kafka clients
    Broker(broker::Arguments),
    /// Run the Kubernetes operator
    Operator(operator::Arguments),
    /// Look at a cluster that runs outside Kubernetes, or end a wait that only its owner can
    Cluster(cluster::Arguments),
}

fn main() -> ExitCode {
    let Arguments { command, log_level } = Arguments::parse();
    let outcome = process::run(log_level, async |stop| match command {
        Command::Dev(arguments) => dev::run(arguments, stop).await,
        Command::Coordinator(arguments) => coordinator::run(arguments, stop).await,
        Command::Broker(arguments) => broker::run(arguments, stop).await,
        Command::Operator(arguments) => operator::run(arguments, stop).await,
        Command::Cluster(arguments) => cluster::run(arguments, stop).await,
    });
    let Err(failure) = outcome else { return ExitCode::SUCCESS };
    // A library's message may have several lines.
    let line = failure.to_string().replace(['\r', '\n'], " ");
    _ = writeln!(std::io::stderr(), "error: {line}");
    ExitCode::from(if matches!(failure, Failure::Usage(_)) { 2 } else { 1 })
}
