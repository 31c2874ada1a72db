//! Runs production brokers and coordinators in one thread, under faults, and checks them from outside.
//!
//! This crate supplies only the environment, the clients and the checks. `docs/internals/simulator.md` explains it.

mod checks;
mod clients;
mod cluster;
mod environment;
mod faults;
mod history;
mod logging;
mod plan;
mod random;
mod records;
mod restores;
mod run;
mod summary;
mod topics;
mod world;

use std::cell::Cell;
use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::process::{self, ExitCode};
use std::{panic, thread};

use clap::Parser;
use parking_lot::Mutex;
use tracing::Level;

use crate::summary::Summary;

thread_local! {
    static SEED: Cell<u64> = const { Cell::new(0) };
}

/// Runs a simulated cluster under faults, once for each seed.
#[derive(Parser)]
struct Arguments {
    /// The first seed
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// How many seeds to run; a single seed prints the log of every process
    #[arg(long, default_value_t = 1)]
    count: u64,
    /// How many seeds to run at once [default: the number of cores]
    #[arg(long)]
    jobs: Option<NonZeroUsize>,
    /// Whether every run has a bucket, or none [default: the runs with an odd seed have one]
    #[arg(long)]
    bucket: Option<bool>,
    /// The most detailed level of a single seed's log
    #[arg(long, default_value_t = Level::INFO)]
    log_level: Level,
}

fn main() -> ExitCode {
    let Arguments { seed, count, jobs, bucket, log_level } = Arguments::parse();
    if count == 1 {
        logging::install(log_level, |line| _ = writeln!(io::stdout(), "{line}"));
    }
    let report_panic = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        eprintln!("seed {} panics", SEED.get());
        report_panic(info);
        // Unwinding would drop the run's tasks after the executor that they use.
        process::exit(1);
    }));
    let seeds = Mutex::new(seed..seed.saturating_add(count));
    let next_seed = || seeds.lock().next();
    let summary = Mutex::new(Summary::default());
    let jobs = jobs.or(thread::available_parallelism().ok()).map_or(1, usize::from);
    thread::scope(|scope| {
        for _ in 0..jobs {
            let spawned = simulation_thread().spawn_scoped(scope, || {
                while let Some(seed) = next_seed() {
                    SEED.set(seed);
                    let outcome = run::run(seed, bucket.unwrap_or(seed % 2 == 1));
                    summary.lock().add(seed, outcome);
                }
            });
            spawned.expect("a thread can be started");
        }
    });
    let summary = summary.into_inner();
    print!("{summary}");
    if summary.has_failed() { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}

/// Without optimization, the futures of a run outgrow the default stack of 2 MiB.
fn simulation_thread() -> thread::Builder {
    thread::Builder::new().stack_size(16 << 20)
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    thread_local! {
        static TRACE: RefCell<Vec<String>> = RefCell::default();
    }

    #[test]
    fn a_seed_gives_the_same_trace_whatever_ran_before_it() {
        simulation_thread().spawn(compare_traces).unwrap().join().unwrap();
    }

    fn compare_traces() {
        logging::install(Level::DEBUG, |line| TRACE.with_borrow_mut(|trace| trace.push(line)));
        let trace = |seed| (format!("{:?}", run::run(seed, seed % 2 == 1)), TRACE.take());
        let first = [1, 2, 3, 4].map(trace);
        assert_ne!(first[0], first[1]);
        for (seed, (outcome, lines)) in [1, 2, 3, 4].into_iter().zip(first).rev() {
            let (replayed_outcome, replayed_lines) = trace(seed);
            for source in ["broker 0 ", "coordinator 0 ", "fault "] {
                let is_traced = lines.iter().any(|line| line[10..].starts_with(source));
                assert!(is_traced, "the trace of seed {seed} has no line from {source}");
            }
            lines
                .iter()
                .zip(&replayed_lines)
                .for_each(|(line, replayed)| assert_eq!(line, replayed));
            assert_eq!((outcome, lines.len()), (replayed_outcome, replayed_lines.len()));
        }
    }
}
