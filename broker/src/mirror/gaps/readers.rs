//! The two logs that a scan reads: the source's partition, and its copy on this broker.

use std::sync::Arc;
use std::time::Duration;

use millrace_ids::{LeaderEpoch, Offset};
use millrace_kafka_client::raw::FetchedBatches;
use millrace_kafka_client::{Code, Error, IsolationLevel};
use millrace_kafka_wire::batch::{
    BatchError, MirroredBatches, TransactionMarker, translate_producer_id,
};
use millrace_log::LogError;
use millrace_metadata::mirror::{Kind, Problem};
use millrace_replica::{ReplicaError, ServingReplica};
use tokio::time::sleep;

use super::keys::{Chunk, ChunkReader, decode};
use super::planner::OpenTransaction;
use crate::disk::Reader;
use crate::hosted::Hosted;
use crate::mirror::lane::{Lane, Route};
use crate::mirror::source::problem;
use crate::node::Node;

const READ_BYTES: usize = 512 << 10;
/// One read that fails would otherwise waste all that the scan has read before it.
const MAX_RETRIES: usize = 5;
const RETRY_PAUSE: Duration = Duration::from_millis(200);
const CLEANUP_POLICY: &str = "cleanup.policy";

/// Reads up to the last stable offset, so the outcome of every transaction is known.
pub(super) struct SourceReader<'a> {
    pub(super) lane: &'a Lane,
    pub(super) route: &'a Route,
}

pub(super) struct CopyReader<'a> {
    pub(super) node: &'a Arc<Node>,
    pub(super) hosted: &'a Arc<Hosted>,
    pub(super) epoch: LeaderEpoch,
    pub(super) end: Offset,
}

impl SourceReader<'_> {
    /// The copy's own setting may be out of date, as after a pause.
    pub(super) async fn is_compacted(&self) -> Result<bool, Problem> {
        let name = &*self.route.source.partition.topic;
        let found = self.lane.client.topic_settings(&[name], Some(&[CLEANUP_POLICY])).await;
        let settings = found.and_then(|mut all| all.remove(name).transpose());
        let settings = settings.map_err(|error| problem(&error))?.unwrap_or_default();
        let unknown = || Kind::Passing.with_message(format!("its {CLEANUP_POLICY} is not known"));
        Ok(settings.get(CLEANUP_POLICY).ok_or_else(unknown)?.value.contains("compact"))
    }

    /// `None` if the response has nothing although it should, as when a quota of the source is used up.
    async fn fetch(&self, from: Offset) -> Result<Option<FetchedBatches>, Error> {
        let Lane { node, running, client, leader, .. } = self.lane;
        let max_bytes = running.await_allowance(node).await.min(READ_BYTES as i32);
        let asked = [(&self.route.source, from)];
        let mut responses = client
            .fetch_raw(leader, &asked, max_bytes, Duration::ZERO, IsolationLevel::ReadCommitted)
            .await?;
        let Some(fetched) = responses.pop().flatten().transpose()? else { return Ok(None) };
        running.count_fetched(node, fetched.bytes.len());
        Ok(Some(fetched).filter(|it| !it.bytes.is_empty() || from >= it.last_stable_offset))
    }
}

impl ChunkReader for SourceReader<'_> {
    async fn read(&self, from: Offset) -> Result<Chunk, Problem> {
        let mut retries = 0..MAX_RETRIES;
        let fetched = loop {
            let failure = match self.fetch(from).await {
                Ok(Some(fetched)) => break fetched,
                Ok(None) => Kind::Passing.with_message(format!("offset {from} gives no batch")),
                // Retention has overtaken the scan, and the next one starts further on.
                Err(error) if error.code() == Some(Code::OffsetOutOfRange) => {
                    return Err(Kind::Passing.with_message(error));
                }
                Err(error) => problem(&error),
            };
            if failure.kind() == Kind::Lasting || retries.next().is_none() {
                return Err(failure);
            }
            sleep(RETRY_PAUSE).await;
        };
        let FetchedBatches {
            bytes,
            log_start_offset: log_start,
            last_stable_offset,
            aborted_transactions: aborted,
            ..
        } = fetched;
        let decoded = self.lane.node.disk.read(Reader::Other, move || {
            let mut checked = MirroredBatches::check(&bytes)?;
            checked.truncate(last_stable_offset);
            let aborted = aborted.into_iter().map(|(first, id)| (first, translate_producer_id(id)));
            decode(&checked.with_leader_epoch(LeaderEpoch(0)), aborted.collect())
        });
        let batches = decoded.await.map_err(|error| undecodable(from, &error))?;
        Ok(Chunk { batches, log_start, readable_end: last_stable_offset })
    }
}

impl CopyReader<'_> {
    pub(super) fn open_transactions(&self) -> Result<Vec<OpenTransaction>, Problem> {
        self.with_log(|serving| {
            let open = serving.log.producers_with_open_transaction().filter_map(|producer| {
                let abort = TransactionMarker {
                    producer_id: producer.id,
                    producer_epoch: producer.epoch,
                    is_commit: false,
                    coordinator_epoch: producer.coordinator_epoch.max(0),
                };
                let (first, timestamp) =
                    (producer.transaction_first_offset?, producer.last_timestamp);
                Some(OpenTransaction { first, abort, timestamp })
            });
            open.collect()
        })
    }

    fn with_log<T>(&self, access: impl FnOnce(ServingReplica<'_>) -> T) -> Result<T, Problem> {
        let outcome: Result<T, ReplicaError> =
            self.hosted.with(self.node, |replica| replica.serving(Some(self.epoch)).map(access));
        outcome.map_err(unreadable)
    }
}

impl ChunkReader for CopyReader<'_> {
    async fn read(&self, from: Offset) -> Result<Chunk, Problem> {
        let mut retries = 0..MAX_RETRIES;
        let (log_start, read) = loop {
            let (log_start, job) = self.with_log(|ServingReplica { log, .. }| {
                (
                    log.log_start_offset(),
                    log.plan_read(from.max(log.log_start_offset()), self.end, READ_BYTES, true),
                )
            })?;
            match self.hosted.run_read(self.node, Reader::Other, || job.run()).await {
                // Compaction or retention has replaced the segment.
                Err(LogError::Stale) if retries.next().is_some() => sleep(RETRY_PAUSE).await,
                read => break (log_start, read.map_err(unreadable)?),
            }
        };
        let aborted =
            self.with_log(|it| it.log.aborted_between(from.max(log_start), read.end_offset))?;
        let aborted =
            aborted.map_err(unreadable)?.into_iter().map(|it| (it.first_offset, it.producer_id));
        let aborted = Vec::from_iter(aborted);
        let decoded = self.node.disk.read(Reader::Other, move || decode(&read.bytes, aborted));
        let batches = decoded.await.map_err(|error| undecodable(from, &error))?;
        Ok(Chunk { batches, log_start, readable_end: self.end })
    }
}

fn unreadable(error: impl std::fmt::Display) -> Problem {
    Kind::Passing.with_message(format!("the copy cannot be read: {error}"))
}

fn undecodable(from: Offset, error: &BatchError) -> Problem {
    Kind::Lasting.with_message(format!("a batch from offset {from} on cannot be read: {error}"))
}
