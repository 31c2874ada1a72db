//! The `millrace` binary: argument parsing, wiring and output. It decides nothing about a cluster.

mod admin;
mod allocator;
mod broker;
mod client;
mod cluster;
mod coordinator;
mod dev;
mod failure;
mod format_level;
mod listener;
mod object_storage;
mod operator;
mod process;
mod terminal;
mod tls;
mod validate;
mod values;

use std::io::Write;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use crate::failure::Failure;

/// Event streaming for Kubernetes that speaks the Kafka protocol
#[derive(Debug, Parser)]
#[command(name = "millrace", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    logging: process::Logging,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Run a whole cluster in this process, on loopback
    Dev(dev::Arguments),
    /// Run a coordinator, which monitors the brokers and elects leaders, like Kafka's controller
    Coordinator(coordinator::Arguments),
    /// Run a broker, which stores records and serves Kafka clients
    Broker(broker::Arguments),
    /// Run the Kubernetes operator
    Operator(operator::Arguments),
    /// Write records to a topic, from files or standard input
    Produce(client::produce::Arguments),
    /// Print the records of topics
    Consume(client::consume::Arguments),
    /// List, describe, create, alter and delete topics
    Topic(client::topic::Arguments),
    /// Show the lag of consumer groups, reset their offsets or delete them
    Group(client::group::Arguments),
    /// Show a cluster's health, recover from lost data, or finalize an upgrade
    Cluster(cluster::Arguments),
    /// Check manifests as Kubernetes and the operator would, without a cluster
    Validate(validate::Arguments),
    /// Print the highest format level that this build can read and write
    FormatLevel(format_level::Arguments),
    /// Print a shell completion script
    #[command(after_help = "Example:\n  source <(millrace completions bash)")]
    Completions { shell: clap_complete::Shell },
}

fn main() -> ExitCode {
    let Arguments { command, logging } = Arguments::parse();
    let outcome = process::run(logging, async |stop| match command {
        Command::Dev(arguments) => dev::run(arguments, stop).await,
        Command::Coordinator(arguments) => coordinator::run(arguments, stop).await,
        Command::Broker(arguments) => broker::run(arguments, stop).await,
        Command::Operator(arguments) => operator::run(arguments, logging.log_format, stop).await,
        Command::Produce(arguments) => client::produce::run(arguments, stop).await,
        Command::Consume(arguments) => client::consume::run(arguments, stop).await,
        Command::Topic(arguments) => client::topic::run(arguments, stop).await,
        Command::Group(arguments) => client::group::run(arguments, stop).await,
        Command::Validate(arguments) => validate::run(arguments),
        Command::FormatLevel(arguments) => format_level::run(&arguments),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "millrace", &mut script);
            std::io::stdout().write_all(&script).map_err(Failure::output)
        }
        Command::Cluster(arguments) => cluster::run(arguments, stop).await,
    });
    let failure = match outcome {
        Ok(()) | Err(Failure::ClosedPipe) => return ExitCode::SUCCESS,
        Err(failure) => failure,
    };
    // A library's message may have several lines.
    let line = failure.to_string().replace(['\r', '\n'], " ");
    _ = writeln!(std::io::stderr(), "error: {}", terminal::escape(&line));
    ExitCode::from(if matches!(failure, Failure::Usage(_)) { 2 } else { 1 })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_example_in_the_help_parses() {
        let command = Arguments::command();
        let helps = command.get_subcommands().filter_map(|command| command.get_after_help());
        let text = helps.map(|help| format!("{help}\n").replace("\\\n", "")).collect::<String>();
        let examples = text.split(['\n', '|', '>', '<', '(', ')']).map(str::trim);
        let examples = Vec::from_iter(examples.filter(|example| example.starts_with("millrace ")));
        assert!(examples.len() > 15, "{examples:?}");
        for example in examples {
            Arguments::try_parse_from(example.split_whitespace()).expect(example);
        }
    }
}
