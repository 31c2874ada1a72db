//! The two logs that a scan reads: the source's partition, and its copy on this broker.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use millrace_ids::{LeaderEpoch, Offset};
use millrace_kafka_client::raw::{FetchTarget, FetchedBatches};
use millrace_kafka_client::{Code, Error, IsolationLevel};
use millrace_kafka_wire::batch::{BatchError, MirroredBatches, translate_producer_id};
use millrace_kafka_wire::response::AbortedTransaction;
use millrace_log::Log;
use millrace_metadata::mirror::{Kind, Problem};
use millrace_runtime::Runtime;

use super::keys::{Chunk, ChunkReader, decode, no_batch_problem};
use super::planner::OpenTransaction;
use crate::mirror::source::{SourceBroker, source_problem};
use crate::replica::LocalReplica;
use crate::storage::{DiskIo, ReadPriority};
use crate::tier::{RemoteBatches, RemoteLog, RemoteRead, RemoteReader};

const READ_BYTES: usize = 512 << 10;
/// Without retries, one failed read would waste all that the scan has read before it.
const MAX_RETRIES: usize = 5;
const RETRY_PAUSE: Duration = Duration::from_millis(200);
const CLEANUP_POLICY: &str = "cleanup.policy";

/// Reads up to the last stable offset, so the outcome of every transaction is known.
pub(super) struct SourceReader<'a> {
    pub(super) runtime: &'a Arc<dyn Runtime>,
    pub(super) disk: &'a DiskIo,
    pub(super) broker: &'a SourceBroker,
    pub(super) target: &'a FetchTarget,
}

pub(super) struct CopyReader<'a> {
    pub(super) runtime: &'a Arc<dyn Runtime>,
    pub(super) disk: &'a DiskIo,
    pub(super) remote_reader: &'a RemoteReader,
    pub(super) replica: &'a Arc<LocalReplica>,
    pub(super) leader_epoch: LeaderEpoch,
    pub(super) end_offset: Offset,
}

impl SourceReader<'_> {
    /// Asks the source, because the copy's own setting may be out of date, as after a pause.
    pub(super) async fn is_compacted(&self) -> Result<bool, Problem> {
        let topic = &*self.target.partition.topic;
        let response = self.broker.client.topic_settings(&[topic], Some(&[CLEANUP_POLICY])).await;
        let settings = response.and_then(|mut topics| topics.remove(topic).transpose());
        let settings = settings.map_err(|error| source_problem(&error))?.unwrap_or_default();
        match settings.get(CLEANUP_POLICY) {
            Some(policy) => Ok(policy.value.contains("compact")),
            None => Err(Kind::Passing
                .with_message(format!("the source did not return the topic's {CLEANUP_POLICY}"))),
        }
    }

    /// Returns `None` if the response is empty although the source has records, as when its quota is used up.
    async fn fetch(&self, from: Offset) -> Result<Option<FetchedBatches>, Error> {
        let SourceBroker { client, address, throttle, .. } = self.broker;
        let max_bytes = throttle.acquire().await.min(READ_BYTES as i32);
        let targets = [(self.target, from)];
        let mut responses = client
            .fetch_raw(address, &targets, max_bytes, Duration::ZERO, IsolationLevel::ReadCommitted)
            .await?;
        let Some(fetched) = responses.pop().flatten().transpose()? else { return Ok(None) };
        throttle.charge(fetched.bytes.len());
        if fetched.bytes.is_empty() && from < fetched.last_stable_offset {
            return Ok(None);
        }
        Ok(Some(fetched))
    }
}

impl ChunkReader for SourceReader<'_> {
    async fn read(&self, from: Offset) -> Result<Chunk, Problem> {
        let mut retries = 0..MAX_RETRIES;
        let fetched = loop {
            let problem = match self.fetch(from).await {
                Ok(Some(fetched)) => break fetched,
                Ok(None) => no_batch_problem(from),
                // Retention has overtaken the scan, and the next scan starts at a later offset.
                Err(error) if error.code() == Some(Code::OffsetOutOfRange) => {
                    return Err(Kind::Passing.with_message(error));
                }
                Err(error) => source_problem(&error),
            };
            if problem.kind() == Kind::Lasting || retries.next().is_none() {
                return Err(problem);
            }
            self.runtime.sleep(RETRY_PAUSE).await;
        };
        let FetchedBatches {
            bytes,
            log_start_offset,
            last_stable_offset,
            aborted_transactions,
            ..
        } = fetched;
        let decoded = self.disk.read(ReadPriority::Normal, move || {
            let mut checked = MirroredBatches::check(&bytes)?;
            checked.truncate(last_stable_offset);
            let aborted = aborted_transactions.into_iter().map(|(first_offset, producer_id)| {
                (first_offset, translate_producer_id(producer_id))
            });
            decode(&checked.with_leader_epoch(LeaderEpoch(0)), aborted.collect())
        });
        let batches = decoded.await.map_err(|error| undecodable(from, &error))?;
        Ok(Chunk { batches, log_start: log_start_offset, readable_end: last_stable_offset })
    }
}

impl CopyReader<'_> {
    pub(super) fn open_transactions(&self) -> Result<Vec<OpenTransaction>, Problem> {
        self.with_log(|log| {
            let open = log.producers_with_open_transaction().filter_map(|producer| {
                Some(OpenTransaction {
                    first_offset: producer.transaction_first_offset?,
                    abort_marker: producer.abort_marker(),
                    timestamp: producer.last_timestamp,
                })
            });
            open.collect()
        })
    }

    /// Returns the next batches if only the bucket has them. A topic can have evicted records if it
    /// has not always been compacted.
    async fn read_evicted(&self, from: Offset) -> Result<Option<RemoteBatches>, Problem> {
        let log = self.replica.with(|replica| {
            let serving = replica.serving(Some(self.leader_epoch)).map_err(unreadable)?;
            Ok::<_, Problem>(RemoteLog::holding(self.replica.id(), &serving, from))
        })?;
        let Some(log) = log else { return Ok(None) };
        let offsets = from..log.end_offset.min(self.end_offset);
        let read = RemoteRead { log, offsets, max_bytes: READ_BYTES, is_sequential: true };
        self.remote_reader.read(&read).await.map(Some).map_err(unreadable)
    }

    async fn read_stored(&self, from: Offset) -> Result<(Bytes, Vec<AbortedTransaction>), Problem> {
        let job = self.with_log(|log| log.plan_read(from, self.end_offset, READ_BYTES, true))?;
        let read = self.replica.run_read(ReadPriority::Normal, || job.run()).await;
        let read = read.map_err(unreadable)?;
        let aborted = self.with_log(|log| log.aborted_between(from, read.end_offset))?;
        let aborted = aborted.map_err(unreadable)?.into_iter().map(|aborted| AbortedTransaction {
            producer_id: aborted.producer_id,
            first_offset: aborted.first_offset,
        });
        Ok((read.bytes, aborted.collect()))
    }

    async fn read_once(&self, from: Offset) -> Result<(Bytes, Vec<AbortedTransaction>), Problem> {
        match self.read_evicted(from).await? {
            Some(read) if read.batches.is_empty() => self.read_stored(read.end_offset).await,
            Some(read) => Ok((read.batches, read.aborted)),
            None => self.read_stored(from).await,
        }
    }

    /// Fails once this broker no longer leads the partition in the scan's epoch.
    fn with_log<T>(&self, access: impl FnOnce(&Log) -> T) -> Result<T, Problem> {
        self.replica.with(|replica| {
            let serving = replica.serving(Some(self.leader_epoch)).map_err(unreadable)?;
            Ok(access(serving.log))
        })
    }
}

impl ChunkReader for CopyReader<'_> {
    async fn read(&self, from: Offset) -> Result<Chunk, Problem> {
        let mut retries = 0..MAX_RETRIES;
        let (log_start, (bytes, aborted)) = loop {
            let log_start = self.with_log(Log::log_start_offset)?;
            match self.read_once(from.max(log_start)).await {
                // Compaction or retention has replaced the segment, or a download has failed.
                Err(_) if retries.next().is_some() => self.runtime.sleep(RETRY_PAUSE).await,
                read => break (log_start, read?),
            }
        };
        let aborted = Vec::from_iter(
            aborted.into_iter().map(|aborted| (aborted.first_offset, aborted.producer_id)),
        );
        let decoded = self.disk.read(ReadPriority::Normal, move || decode(&bytes, aborted));
        let batches = decoded.await.map_err(|error| undecodable(from, &error))?;
        Ok(Chunk { batches, log_start, readable_end: self.end_offset })
    }
}

fn unreadable(error: impl Display) -> Problem {
    Kind::Passing.with_message(format!("the copy cannot be read: {error}"))
}

fn undecodable(from: Offset, error: &BatchError) -> Problem {
    Kind::Lasting.with_message(format!("a batch at or after offset {from} cannot be read: {error}"))
}
