//! A load generator that leaves the cores to the brokers: one thread, and batches that are built once.
//!
//! It speaks plain Kafka, follows no change of leader, and fails on any error. See `docs/reference/performance.md`.

mod connection;
mod endpoint;
mod floor;
mod reader;
mod run;
mod topic;
mod writer;

use std::process::ExitCode;

use clap::Parser;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

#[derive(Parser)]
#[command(about)]
enum Command {
    /// Writes to a topic with acks=all and idempotence, reads along, and prints figures as JSON
    Run(run::Options),
    /// Sends bytes over loopback and appends them to three files, with no protocol
    Floor(floor::Options),
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Run(options) => run::run(options).await.map(|figures| println!("{figures}")),
        Command::Floor(options) => floor::run(&options),
    };
    outcome
        .inspect_err(|error| eprintln!("error: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
