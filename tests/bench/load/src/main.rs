//! A load generator that leaves the CPU to the brokers. It uses one thread, and builds each batch
//! only once.
//!
//! It speaks plain Kafka, does not follow leader changes, and fails on any error. See
//! `docs/reference/performance.md`.

mod connection;
mod consumer;
mod endpoint;
mod floor;
mod producer;
mod run;
mod topic;

use std::process::ExitCode;

use clap::Parser;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

#[derive(Parser)]
#[command(about)]
enum Command {
    /// Writes to a topic with acks=all and idempotence, consumes it at the same time, and prints figures as JSON
    Run(run::Options),
    /// Sends bytes over loopback and appends them to three files, with no protocol
    Floor(floor::Options),
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Run(options) => run::run(options).await.map(|figures| println!("{figures}")),
        Command::Floor(options) => floor::run(&options),
    };
    if let Err(error) = result {
        eprintln!("error: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
