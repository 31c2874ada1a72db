//! Writing to one topic.
//!
//! With `acks=all` it is idempotent: each record is stored once, and in its partition's order,
//! whatever is retried. The first record that cannot be stored ends it, so none is passed over.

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
    /// Before compression. A batch that the topic finds too large is split.
    pub max_batch_bytes: usize,
    /// With this much unacknowledged, [`Producer::send`] waits.
    pub max_queued_bytes: usize,
    /// How long a partition may go without an acknowledgement that it waits for.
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
    /// Without it, by key, or else in turn.
    pub partition: Option<i32>,
    /// Without it, now.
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
    /// Some of these may have been stored all the same.
    pub unacknowledged: u64,
    pub failure: Option<Error>,
}

impl Producer {
    /// Fails within seconds if the topic is not there and is not made.
    pub async fn start(client: Client, topic: &str, options: Options) -> Result<Producer, Error> {
        let (sender, (records, arrivals)) =
            (Sender::new(client, topic, options).await?, mpsc::channel(1));
        Ok(Producer { records, task: tokio::spawn(sender.run(arrivals)), sent: 0 })
    }

    /// Waits for room in the queue. Records given after a failure count as unacknowledged, and so do
    /// these if the future is dropped.
    pub async fn send(&mut self, records: Vec<Record>) {
        self.sent += records.len() as u64;
        _ = self.records.send(records).await;
    }

    /// Resolves once the producer has failed.
    pub async fn wait_for_failure(&self) {
        self.records.closed().await
    }

    /// Waits until all is acknowledged, or one record has failed.
    pub async fn finish(self) -> DeliveryReport {
        drop(self.records);
        let report = self.task.await.expect("a panic ends the process");
        DeliveryReport { unacknowledged: self.sent - report.acknowledged, ..report }
    }
}
