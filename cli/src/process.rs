//! What every command sets up: logs, limits, the runtime and signals.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};
use std::{panic, process};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::failure::Failure;
use crate::{allocator, values};

/// A wrapper such as `timeout` signals both its child and their group, so one request arrives twice.
const ECHO_WINDOW: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, clap::Args)]
pub(crate) struct Logging {
    /// How much to log to standard error: error, warn, info, debug or trace
    #[arg(long, global = true, env = "MILLRACE_LOG", default_value = "info")]
    #[arg(value_name = "LEVEL", value_parser = values::log_level, display_order = 100)]
    pub(crate) log_level: Level,
    /// How to log: text, or json for one object a line
    #[arg(long, global = true, env = "MILLRACE_LOG_FORMAT", default_value = "text")]
    #[arg(value_name = "FORMAT", value_parser = log_format, display_order = 101)]
    pub(crate) log_format: LogFormat,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LogFormat {
    Text,
    Json,
}

/// Runs `command`, whose token is cancelled by SIGTERM or SIGINT.
pub(crate) fn run(
    logging: Logging,
    command: impl AsyncFnOnce(CancellationToken) -> Result<(), Failure>,
) -> Result<(), Failure> {
    let memory_limit_bytes = millrace_broker::memory_limit_bytes();
    allocator::configure(memory_limit_bytes);
    start_logging(logging);
    abort_on_panic();
    raise_open_file_limit();
    let runtime = runtime(memory_limit_bytes).map_err(Failure::system("start the runtime"))?;
    let outcome = runtime.block_on(async {
        command(stop_on_signal().map_err(Failure::system("handle signals"))?).await
    });
    // Whatever matters is synced by now, and a name lookup can hang for long.
    runtime.shutdown_background();
    outcome
}

/// Each worker thread keeps a few MiB for decompression, so a small container on a large machine gets
/// fewer workers than cores.
fn runtime(memory_limit_bytes: u64) -> io::Result<tokio::runtime::Runtime> {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let affordable = usize::try_from(memory_limit_bytes >> 27).unwrap_or(usize::MAX).max(2);
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    if affordable < cores {
        builder.worker_threads(affordable);
    }
    builder.enable_all().build()
}

/// Empty, as an unset variable in a manifest expands, means the default.
fn log_format(text: &str) -> Result<LogFormat, &'static str> {
    match text {
        "" | "text" => Ok(LogFormat::Text),
        "json" => Ok(LogFormat::Json),
        _ => Err("expected text or json"),
    }
}

fn start_logging(Logging { log_level: level, log_format }: Logging) {
    let wants_colour = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let lines = tracing_subscriber::fmt::layer().with_writer(io::stderr);
    let lines = match log_format {
        LogFormat::Text => lines
            .with_ansi(wants_colour && io::stderr().is_terminal())
            .with_target(level > Level::INFO)
            .boxed(),
        LogFormat::Json => lines.json().flatten_event(true).with_span_list(false).boxed(),
    };
    // Libraries are chatty about every frame.
    let libraries = if level == Level::TRACE { Level::DEBUG } else { level.min(Level::WARN) };
    let filter = Targets::new().with_target("millrace", level).with_default(libraries);
    // It quotes any answer that it cannot parse, which may be a Secret.
    let filter = filter.with_target("kube_client::client", Level::ERROR);
    tracing_subscriber::registry().with(lines).with(filter).init();
}

/// A debug build would otherwise limp on without the task that found a broken invariant.
fn abort_on_panic() {
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        report(panic);
        process::abort();
    }));
}

/// The usual soft limit, 1024, is too few for a broker's clients and segments.
fn raise_open_file_limit() {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        tracing::debug!(%error, "cannot raise the limit on open files");
    }
}

/// Having handlers is also what makes the kernel deliver these to a container's PID 1.
fn stop_on_signal() -> io::Result<CancellationToken> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let stop = CancellationToken::new();
    let stopping = stop.clone();
    // On a runtime worker, since the main thread may be busy recovering logs.
    tokio::spawn(async move {
        let mut signalled = async || {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
        };
        signalled().await;
        let first = Instant::now();
        tracing::info!("stopping; a second signal exits at once");
        stopping.cancel();
        loop {
            signalled().await;
            if first.elapsed() > ECHO_WINDOW {
                _ = writeln!(io::stderr(), "error: a second signal cut the shutdown short");
                process::exit(1);
            }
        }
    });
    Ok(stop)
}
