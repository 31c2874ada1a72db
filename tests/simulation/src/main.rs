//! A whole cluster and its clients in one thread, under faults, checked from outside.
//!
//! The state machines and the log are the production ones. What carries out their effects is this
//! crate's own, written after the tokio layer's. `docs/internals/testing.md` says how to use it.

mod audit;
mod broker;
mod clients;
mod coordinator;
mod faults;
mod healing;
mod history;
mod logging;
mod network;
mod plan;
mod records;
mod run;
mod runtime;
mod store;
mod tally;
mod world;

use std::cell::Cell;
use std::process::ExitCode;
use std::sync::Mutex;
use std::{panic, thread};

use clap::Parser;

use crate::tally::Tally;

thread_local! {
    static SEED: Cell<u64> = const { Cell::new(0) };
}

/// Runs a simulated cluster under faults, once for each seed.
#[derive(Parser)]
struct Arguments {
    /// The first seed
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// How many seeds; a single one prints the log of every process
    #[arg(long, default_value_t = 1)]
    count: u64,
    /// How many at once [default: the number of cores]
    #[arg(long)]
    jobs: Option<usize>,
}

fn main() -> ExitCode {
    let Arguments { seed, count, jobs } = Arguments::parse();
    logging::install(count == 1);
    let report_panic = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        eprintln!("seed {} panics", SEED.get());
        report_panic(info);
    }));
    let (seeds, tally) =
        (Mutex::new(seed..seed.saturating_add(count)), Mutex::new(Tally::default()));
    let next_seed = || seeds.lock().ok()?.next();
    thread::scope(|scope| {
        for _ in
            0..jobs.or(thread::available_parallelism().ok().map(usize::from)).unwrap_or(1).max(1)
        {
            scope.spawn(|| {
                while let Some(seed) = next_seed() {
                    SEED.set(seed);
                    let outcome = run::run(seed);
                    tally.lock().expect("counting does not panic").add(seed, outcome);
                }
            });
        }
    });
    let tally = tally.into_inner().expect("counting does not panic");
    print!("{tally}");
    if tally.has_failed() { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_seed_replays_its_run_exactly() {
        let describe = |seed| format!("{:?}", super::run::run(seed));
        let first = [1, 2, 3].map(describe);
        assert_eq!([3, 2, 1].map(describe), [2, 1, 0].map(|nth| first[nth].clone()));
        assert_ne!(first[0], first[1]);
    }
}
