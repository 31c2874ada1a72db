//! The setup that all commands share: logging, resource limits, the runtime and signals.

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

/// A second signal within this time is ignored. A wrapper such as `timeout` signals both its child
/// and the process group, so one request to stop arrives twice.
const DUPLICATE_SIGNAL_WINDOW: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, clap::Args)]
pub(crate) struct Logging {
    /// The level of the log on standard error: error, warn, info, debug or trace
    #[arg(long, global = true, env = "MILLRACE_LOG", default_value = "info")]
    #[arg(value_name = "LEVEL", value_parser = values::log_level, display_order = 100)]
    pub(crate) log_level: Level,
    /// The format of the log: text, or json for one object per line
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
    // All data has been flushed by now. Do not wait for blocking tasks, because a DNS lookup can
    // hang.
    runtime.shutdown_background();
    outcome
}

/// Builds the runtime. Each worker thread keeps a few MiB for decompression, so a small container
/// on a large machine gets fewer workers than cores.
fn runtime(memory_limit_bytes: u64) -> io::Result<tokio::runtime::Runtime> {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let max_workers = usize::try_from(memory_limit_bytes >> 27).unwrap_or(usize::MAX).max(2);
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    if max_workers < cores {
        builder.worker_threads(max_workers);
    }
    builder.enable_all().build()
}

/// An empty value means the default, because an unset variable in a manifest expands to nothing.
fn log_format(text: &str) -> Result<LogFormat, &'static str> {
    match text {
        "" | "text" => Ok(LogFormat::Text),
        "json" => Ok(LogFormat::Json),
        _ => Err("expected text or json"),
    }
}

fn start_logging(Logging { log_level: level, log_format }: Logging) {
    let wants_color = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let layer = tracing_subscriber::fmt::layer().with_writer(io::stderr);
    let layer = match log_format {
        LogFormat::Text => layer
            .with_ansi(wants_color && io::stderr().is_terminal())
            .with_target(level > Level::INFO)
            .boxed(),
        LogFormat::Json => layer.json().flatten_event(true).with_span_list(false).boxed(),
    };
    // Libraries log every frame, so they get a less verbose level.
    let library_level = if level == Level::TRACE { Level::DEBUG } else { level.min(Level::WARN) };
    let filter = Targets::new().with_target("millrace", level).with_default(library_level);
    // kube's client logs any response that it cannot parse, and the response may be a Secret.
    let filter = filter.with_target("kube_client::client", Level::ERROR);
    tracing_subscriber::registry().with(layer).with(filter).init();
}

/// Makes a panic end the process. A debug build would otherwise keep running without the task that
/// panicked.
fn abort_on_panic() {
    let default_hook = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        default_hook(panic);
        process::abort();
    }));
}

/// Raises the soft limit to the hard limit. The usual 1024 files are too few for a broker's
/// connections and segments.
fn raise_open_file_limit() {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        tracing::debug!(%error, "cannot raise the limit on open files");
    }
}

/// Returns a token that the first signal cancels. The kernel delivers these signals to a
/// container's PID 1 only if it has handlers for them.
fn stop_on_signal() -> io::Result<CancellationToken> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let stop = CancellationToken::new();
    let stopping = stop.clone();
    // The task runs on a worker thread, because the main thread may be busy recovering logs.
    tokio::spawn(async move {
        let mut next_signal = async || {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
        };
        next_signal().await;
        let first = Instant::now();
        tracing::info!("stopping; a second signal exits at once");
        stopping.cancel();
        loop {
            next_signal().await;
            if first.elapsed() > DUPLICATE_SIGNAL_WINDOW {
                _ = writeln!(io::stderr(), "error: a second signal cut the shutdown short");
                process::exit(1);
            }
        }
    });
    Ok(stop)
}
