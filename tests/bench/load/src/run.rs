//! One run: starts the producers and the consumers, paces the producers, and reports the results.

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
use crate::producer::{self, Producer};
use crate::topic::{self, retry};
use crate::{Result, consumer};

/// A producer that is this many requests behind its schedule delays the others. The delay is still
/// measured.
const MAX_OVERDUE_REQUESTS: usize = 100_000;
const CONSUME_TIMEOUT: Duration = Duration::from_secs(180);

#[derive(Args)]
pub(crate) struct Options {
    /// One broker's address
    #[arg(long)]
    bootstrap: String,
    /// Speaks TLS, and trusts the certificates in this PEM file
    #[arg(long)]
    ca: Option<PathBuf>,
    /// The topic, which must be empty if there are producers
    #[arg(long)]
    topic: String,
    /// Creates the topic first, with three replicas of this many partitions
    #[arg(long)]
    create: Option<i32>,
    /// The number of producers, each connected to every leader. With 0, --records are only consumed
    #[arg(long, default_value_t = 1)]
    producers: usize,
    /// Ends after at least this many records
    #[arg(long, required_unless_present = "seconds", required_if_eq("producers", "0"))]
    records: Option<u64>,
    /// Ends after this many seconds
    #[arg(long)]
    seconds: Option<u32>,
    /// Records per second, from all producers together [default: as many as the brokers accept]
    #[arg(long, value_parser = value_parser!(u32).range(1..))]
    rate: Option<u32>,
    #[arg(long, default_value_t = 100, value_parser = value_parser!(u32).range(8..))]
    pub(crate) record_bytes: u32,
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u16).range(1..))]
    pub(crate) batch_records: u16,
    /// Batches per request, each for another partition, as far as the leader has that many
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u16).range(1..))]
    pub(crate) request_batches: u16,
}

/// The counters that the producers and the consumers of a run share.
pub(crate) struct Progress {
    start: Instant,
    max_records: u64,
    max_time: Duration,
    sent: Cell<u64>,
    consumed: Cell<u64>,
    has_consumed: Notify,
    /// The latency of each batch, from when it was scheduled to be sent until it was consumed.
    latencies: RefCell<Vec<Duration>>,
}

pub(crate) async fn run(options: Options) -> Result<Value> {
    let bootstrap = &Endpoint::new(options.bootstrap.clone(), options.ca.as_deref())?;
    let name = &TopicName(options.topic.clone().into());
    if let Some(partitions) = options.create {
        retry(async || topic::create(bootstrap, name, partitions).await).await?;
    }
    let leaders = retry(async || topic::leaders(bootstrap, name).await).await?;
    let mut producers = Vec::new();
    for _ in 0..options.producers {
        let id = retry(async || topic::producer_id(bootstrap).await).await?;
        for leader in &leaders {
            producers.push(Producer::open(leader, id, &options).await?);
        }
    }

    let progress = &Progress::start(&options);
    let schedules = match options.rate {
        Some(rate) => pace(&producers, rate, progress.start).into_iter().map(Some).collect(),
        None => producers.iter().map(|_| None).collect::<Vec<_>>(),
    };
    let producing = producers
        .into_iter()
        .zip(schedules)
        .map(|(producer, schedule)| producer.run(schedule, progress));
    let completion = async {
        try_join_all(producing).await?;
        let due = if options.producers == 0 { progress.max_records } else { progress.sent.get() };
        progress.wait_until_consumed(due).await
    };
    tokio::select! {
        result = completion => result?,
        failed = try_join_all(leaders.iter().map(|leader| consumer::consume(leader, progress))) => drop(failed?),
    }
    Ok(progress.figures())
}

/// Tells each producer, round-robin, when its next request is due. It runs on a thread, because
/// tokio's timers can be whole milliseconds late.
fn pace(
    producers: &[Producer],
    records_per_s: u32,
    start: Instant,
) -> Vec<mpsc::Receiver<Duration>> {
    let mut senders = Vec::new();
    let mut schedules = Vec::new();
    for producer in producers {
        let (sender, schedule) = mpsc::channel(MAX_OVERDUE_REQUESTS);
        senders.push((sender, Duration::from_secs(producer.request_records()) / records_per_s));
        schedules.push(schedule);
    }
    thread::spawn(move || {
        let mut due = Duration::ZERO;
        while senders.iter().any(|(sender, _)| !sender.is_closed()) {
            for (sender, interval) in &senders {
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
            max_time: options
                .seconds
                .map_or(Duration::MAX, |seconds| Duration::from_secs(seconds.into())),
            sent: Cell::new(0),
            consumed: Cell::new(0),
            has_consumed: Notify::new(),
            latencies: RefCell::default(),
        }
    }

    pub(crate) fn elapsed(&self) -> Duration {
        self.start.elapsed()
    }

    /// Returns whether the run continues with a request that is scheduled at `due`. If so, its
    /// records count as sent.
    pub(crate) fn may_send(&self, due: Duration, records: u64) -> bool {
        if due >= self.max_time || self.sent.get() >= self.max_records {
            return false;
        }
        self.sent.update(|sent| sent + records);
        true
    }

    pub(crate) fn record_consumed(&self, records: u64, batch: &[u8]) {
        self.consumed.update(|consumed| consumed + records);
        if self.sent.get() > 0 {
            self.latencies
                .borrow_mut()
                .push(self.elapsed().saturating_sub(producer::scheduled_time(batch)));
        }
        self.has_consumed.notify_one();
    }

    async fn wait_until_consumed(&self, due: u64) -> Result<()> {
        while self.consumed.get() < due
            && tokio::time::timeout(CONSUME_TIMEOUT, self.has_consumed.notified()).await.is_ok()
        {
        }
        let consumed = self.consumed.get();
        if consumed == due {
            Ok(())
        } else {
            Err(format!("read {consumed} records of {due}").into())
        }
    }

    fn figures(&self) -> Value {
        let seconds = self.elapsed().as_secs_f64();
        let mut latencies = self.latencies.take();
        latencies.sort_unstable();
        let percentile_ms = |percent: usize| {
            latencies
                .get(latencies.len() * percent / 100)
                .map(|latency| latency.as_secs_f64() * 1e3)
        };
        json!({
            "records": self.consumed.get(),
            "seconds": seconds,
            "median_ms": percentile_ms(50),
            "p99_ms": percentile_ms(99),
        })
    }
}
