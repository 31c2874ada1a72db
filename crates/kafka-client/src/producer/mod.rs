//! A producer that writes to one topic.
//!
//! With `acks=all` the producer is idempotent: each record is stored once and in its partition's
//! order, whatever is retried. The producer stops at the first record that cannot be stored, so it
//! never skips one.

mod partitioner;
mod queue;
mod sender;

use std::time::Duration;

use bytes::Bytes;
use millrace_ids::Timestamp;
pub use millrace_kafka_wire::batch::Codec;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use crate::{Client, Error};
use sender::Sender;

#[derive(Clone, Debug)]
pub struct Options {
    pub acks: Acks,
    pub codec: Codec,
    /// How long a batch waits for more records.
    pub linger: Duration,
    /// The size limit of a batch before compression. If the broker rejects a batch as too large,
    /// the batch is split.
    pub max_batch_bytes: usize,
    /// [`Producer::send`] waits while this many bytes are unacknowledged.
    pub max_queued_bytes: usize,
    /// How long a partition's batches are retried before the producer fails.
    pub timeout: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Acks {
    None = 0,
    Leader = 1,
    All = -1,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Record {
    /// If this is `None`, the key selects the partition. Records without a key are spread
    /// round-robin.
    pub partition: Option<i32>,
    /// If this is `None`, the record gets the current time.
    pub timestamp: Option<Timestamp>,
    pub key: Option<Bytes>,
    pub value: Option<Bytes>,
    pub headers: Vec<(String, Option<Bytes>)>,
}

#[derive(Debug)]
pub struct Producer {
    records: mpsc::Sender<Vec<Record>>,
    task: JoinHandle<DeliveryReport>,
    sent: u64,
}

/// With [`Acks::None`], a record counts as acknowledged once it has been written to the socket.
#[derive(Debug)]
pub struct DeliveryReport {
    pub acknowledged: u64,
    /// The broker may have stored some of these records nevertheless.
    pub unacknowledged: u64,
    pub failure: Option<Error>,
}

impl Producer {
    /// Starts a producer. Fails within seconds if the topic does not exist and is not auto-created.
    pub async fn start(client: Client, topic: &str, options: Options) -> Result<Producer, Error> {
        let sender = Sender::new(client, topic, options).await?;
        let (records, receiver) = mpsc::channel(1);
        Ok(Producer { records, task: tokio::spawn(sender.run(receiver)), sent: 0 })
    }

    /// Queues `records`, and waits if the queue is full. They count as unacknowledged if the
    /// producer has failed, or if the future is dropped.
    pub async fn send(&mut self, records: Vec<Record>) {
        self.sent += records.len() as u64;
        _ = self.records.send(records).await;
    }

    /// Resolves once the producer has failed.
    pub async fn wait_for_failure(&self) {
        self.records.closed().await
    }

    /// Waits until all records are acknowledged, or until one has failed.
    pub async fn finish(self) -> DeliveryReport {
        drop(self.records);
        let report = self.task.await.expect("a panic ends the process");
        DeliveryReport { unacknowledged: self.sent - report.acknowledged, ..report }
    }
}
