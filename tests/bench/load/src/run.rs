//! One run: its writers, their pace, its readers, and its figures.

use std::cell::{Cell, RefCell};
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use clap::{Args, value_parser};
use futures::future::try_join_all;
use kafka_protocol::messages::TopicName;
use serde_json::{Value, json};
use tokio::sync::{Notify, mpsc};

use crate::endpoint::Endpoint;
use crate::topic::{self, patiently};
use crate::writer::{self, Writer};
use crate::{Result, reader};

/// A writer that is this many requests late holds up the others. Their lateness is still measured.
const MAX_OVERDUE_REQUESTS: usize = 100_000;
const MAX_SILENCE: Duration = Duration::from_secs(180);

#[derive(Args)]
pub(crate) struct Options {
    /// One broker's address
    #[arg(long)]
    bootstrap: String,
    /// Speaks TLS, and trusts the certificates in this PEM file
    #[arg(long)]
    ca: Option<PathBuf>,
    /// Must be empty, if there are producers
    #[arg(long)]
    topic: String,
    /// Creates the topic first, with three replicas of this many partitions
    #[arg(long)]
    create: Option<i32>,
    /// Each connects to every leader. With none, --records are only read
    #[arg(long, default_value_t = 1)]
    producers: usize,
    /// Ends after at least this many
    #[arg(long, required_unless_present = "seconds", required_if_eq("producers", "0"))]
    records: Option<u64>,
    /// Ends after this long
    #[arg(long)]
    seconds: Option<u32>,
    /// Records a second, from all producers together [default: as many as are taken]
    #[arg(long, value_parser = value_parser!(u32).range(1..))]
    rate: Option<u32>,
    #[arg(long, default_value_t = 100, value_parser = value_parser!(u32).range(8..))]
    pub(crate) record_bytes: u32,
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u16).range(1..))]
    pub(crate) batch_records: u16,
    /// Each for another partition, as far as the leader has that many
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u16).range(1..))]
    pub(crate) request_batches: u16,
}

/// What the writers and readers of a run share.
pub(crate) struct Progress {
    start: Instant,
    max_records: u64,
    max_time: Duration,
    sent: Cell<u64>,
    read: Cell<u64>,
    has_read: Notify,
    /// Of each batch, from when it was due to be sent until it was read.
    latencies: RefCell<Vec<Duration>>,
}

pub(crate) async fn run(options: Options) -> Result<Value> {
    let bootstrap = &Endpoint::new(options.bootstrap.clone(), options.ca.as_deref())?;
    let name = &TopicName(options.topic.clone().into());
    if let Some(partitions) = options.create {
        patiently(async || topic::create(bootstrap, name, partitions).await).await?;
    }
    let leaders = patiently(async || topic::leaders(bootstrap, name).await).await?;
    let mut writers = Vec::new();
    for _ in 0..options.producers {
        let id = patiently(async || topic::producer_id(bootstrap).await).await?;
        for leader in &leaders {
            writers.push(Writer::open(leader, id, &options).await?);
        }
    }

    let progress = &Progress::start(&options);
    let schedules = match options.rate {
        Some(rate) => pace(&writers, rate, progress.start).into_iter().map(Some).collect(),
        None => writers.iter().map(|_| None).collect::<Vec<_>>(),
    };
    let writing =
        writers.into_iter().zip(schedules).map(|(it, schedule)| it.run(schedule, progress));
    let counting_back = async {
        try_join_all(writing).await?;
        let due = if options.producers == 0 { progress.max_records } else { progress.sent.get() };
        progress.await_read(due).await
    };
    tokio::select! {
        counted = counting_back => counted?,
        failed = try_join_all(leaders.iter().map(|it| reader::read(it, progress))) => drop(failed?),
    }
    Ok(progress.figures())
}

/// Tells the writers in turn that a request is due. On a thread, since tokio's timers are whole
/// milliseconds late.
fn pace(writers: &[Writer], records_per_s: u32, start: Instant) -> Vec<mpsc::Receiver<Duration>> {
    let (mut turns, mut schedules) = (Vec::new(), Vec::new());
    for writer in writers {
        let (sender, schedule) = mpsc::channel(MAX_OVERDUE_REQUESTS);
        turns.push((sender, Duration::from_secs(writer.request_records()) / records_per_s));
        schedules.push(schedule);
    }
    thread::spawn(move || {
        let mut due = Duration::ZERO;
        while turns.iter().any(|(sender, _)| !sender.is_closed()) {
            for (sender, interval) in &turns {
                thread::sleep(due.saturating_sub(start.elapsed()));
                _ = sender.blocking_send(due);
                due += *interval;
            }
        }
    });
    schedules
}

impl Progress {
    fn start(options: &Options) -> Progress {
        Progress {
            start: Instant::now(),
            max_records: options.records.unwrap_or(u64::MAX),
            max_time: options.seconds.map_or(Duration::MAX, |it| Duration::from_secs(it.into())),
            sent: Cell::new(0),
            read: Cell::new(0),
            has_read: Notify::new(),
            latencies: RefCell::default(),
        }
    }

    pub(crate) fn elapsed(&self) -> Duration {
        self.start.elapsed()
    }

    /// If so, the records count as sent.
    pub(crate) fn may_send(&self, due: Duration, records: u64) -> bool {
        let may = due < self.max_time && self.sent.get() < self.max_records;
        self.sent.update(|sent| if may { sent + records } else { sent });
        may
    }

    pub(crate) fn note_read(&self, records: u64, batch: &[u8]) {
        self.read.update(|read| read + records);
        if self.sent.get() > 0 {
            self.latencies.borrow_mut().push(self.elapsed().saturating_sub(writer::due(batch)));
        }
        self.has_read.notify_one();
    }

    async fn await_read(&self, due: u64) -> Result<()> {
        while self.read.get() < due
            && tokio::time::timeout(MAX_SILENCE, self.has_read.notified()).await.is_ok()
        {}
        let read = self.read.get();
        if read == due { Ok(()) } else { Err(format!("read {read} records of {due}").into()) }
    }

    fn figures(&self) -> Value {
        let seconds = self.elapsed().as_secs_f64();
        let mut latencies = self.latencies.take();
        latencies.sort_unstable();
        let percentile_ms = |percent: usize| {
            latencies.get(latencies.len() * percent / 100).map(|it| it.as_secs_f64() * 1e3)
        };
        json!({
            "records": self.read.get(),
            "seconds": seconds,
            "median_ms": percentile_ms(50),
            "p99_ms": percentile_ms(99),
        })
    }
}
