//! The task that fetches a set of partitions ahead of the consumer.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use kafka_protocol::ResponseError as Code;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

use super::Options;
use super::fetch::{FetchParameters, FetchedRecords, fetch};
use crate::client::RETRY_BACKOFF;
use crate::offsets::Offsets;
use crate::outage::OutageLogger;
use crate::{Client, Error, Metadata, OffsetSpec, TopicPartition};

const FETCH_MAX_WAIT: Duration = Duration::from_millis(500);
const MAX_PARTITION_FETCH_BYTES: i32 = 1 << 20;

type FetchResult = Result<Vec<(TopicPartition, Result<FetchedRecords, Error>)>, Error>;

pub(super) struct Fetcher {
    pub(super) client: Client,
    pub(super) options: Options,
    /// The next offset to fetch, for each partition that has no fetch in flight.
    pub(super) positions: Offsets,
    /// The offset at which to stop, for each partition that has one.
    pub(super) end_offsets: Offsets,
    pub(super) queue: mpsc::Sender<Result<FetchedRecords, Error>>,
}

impl Fetcher {
    /// Fetches until every partition has reached its end offset or an error is fatal, and then
    /// closes the queue.
    pub(super) async fn run(mut self) {
        if let Err(error) = self.fetch_until_done().await {
            _ = self.queue.send(Err(error)).await;
        }
    }

    async fn fetch_until_done(&mut self) -> Result<(), Error> {
        let partitions = Vec::from_iter(self.positions.keys().cloned());
        let mut metadata = Metadata::default();
        let mut is_metadata_stale = true;
        let mut metadata_backoff = Duration::ZERO;
        let mut fetches = JoinSet::new();
        let mut busy_leaders = BTreeSet::new();
        let mut outage = OutageLogger::default();
        for round in 0.. {
            self.positions.retain(|partition, offset| {
                self.end_offsets.get(partition).is_none_or(|end| *offset < *end)
            });
            if self.positions.is_empty() && fetches.is_empty() {
                break;
            }
            if is_metadata_stale {
                is_metadata_stale = false;
                sleep(metadata_backoff).await;
                metadata_backoff = RETRY_BACKOFF;
                match self.client.metadata_for(partitions.iter()).await {
                    Ok(fresh) => metadata = fresh,
                    Err(error) => outage.record_if_retriable(error)?,
                }
            }

            let mut positions_by_leader = BTreeMap::<&str, Offsets>::new();
            for (partition, &offset) in &self.positions {
                match metadata.leader(partition) {
                    Ok(leader) if busy_leaders.contains(leader) => {}
                    Ok(leader) => {
                        positions_by_leader
                            .entry(leader)
                            .or_default()
                            .insert(partition.clone(), offset);
                    }
                    Err(error) => {
                        outage.record_if_retriable(error)?;
                        is_metadata_stale = true;
                    }
                }
            }
            for (leader, positions) in positions_by_leader {
                self.positions.retain(|partition, _| !positions.contains_key(partition));
                busy_leaders.insert(leader.to_owned());
                fetches.spawn(self.fetch_from(leader.to_owned(), positions, round));
            }

            let mut completed = Vec::from_iter(fetches.join_next().await);
            completed.extend(std::iter::from_fn(|| fetches.try_join_next()));
            for task in completed {
                let (leader, positions, fetched) = task.expect("a panic ends the process");
                busy_leaders.remove(&leader);
                self.positions.extend(positions);
                match self.handle_response(fetched).await {
                    Ok(()) if !is_metadata_stale => outage.record_success(),
                    Ok(()) => {}
                    Err(error) => {
                        outage.record_if_retriable(error)?;
                        is_metadata_stale = true;
                    }
                }
            }
        }
        Ok(())
    }

    fn fetch_from(
        &self,
        leader: String,
        positions: Offsets,
        round: usize,
    ) -> impl Future<Output = (String, Offsets, FetchResult)> + use<> {
        let client = self.client.clone();
        let Options { isolation, poll_interval, .. } = self.options;
        let max_wait = if poll_interval.is_some() { Duration::ZERO } else { FETCH_MAX_WAIT };
        let parameters =
            FetchParameters { isolation, max_wait, max_partition_bytes: MAX_PARTITION_FETCH_BYTES };
        // The pause comes before a fetch rather than after it, so that it delays no fetched record.
        let pause = poll_interval.filter(|_| round > 0).unwrap_or_default();
        let start_at = Instant::now() + pause;
        async move {
            if start_at > Instant::now() {
                sleep_until(start_at).await;
            }
            let fetched = fetch(&client, &leader, &positions, round, parameters).await;
            (leader, positions, fetched)
        }
    }

    /// Queues all the fetched records. If any partition failed, it then returns an error,
    /// preferring one that is not retriable.
    async fn handle_response(&mut self, fetched: FetchResult) -> Result<(), Error> {
        let mut outcome = Ok(());
        for (partition, records) in fetched? {
            let result = match records {
                Ok(records) => {
                    self.enqueue(records).await;
                    Ok(())
                }
                Err(error) if error.code() == Some(Code::OffsetOutOfRange) => {
                    self.reset_position(partition).await
                }
                Err(error) => Err(error),
            };
            if result.is_err() && outcome.as_ref().err().is_none_or(Error::is_retriable) {
                outcome = result;
            }
        }
        outcome
    }

    async fn enqueue(&mut self, mut records: FetchedRecords) {
        self.positions.insert(records.partition.clone(), records.offsets.end);
        if let Some(&end_offset) = self.end_offsets.get(&records.partition) {
            records.offsets.end = records.offsets.end.min(end_offset);
        }
        if !records.offsets.is_empty() {
            _ = self.queue.send(Ok(records)).await;
        }
    }

    /// Moves a position that is out of range to the nearer end of the log.
    async fn reset_position(&mut self, partition: TopicPartition) -> Result<(), Error> {
        let out_of_range = self.positions[&partition];
        let spec = OffsetSpec::Offset(out_of_range);
        let offsets =
            self.client.resolve_offsets(&[partition], spec, self.options.isolation).await?;
        for (partition, offset) in offsets {
            tracing::warn!(
                "{partition} does not have offset {out_of_range}: continuing from {offset}"
            );
            self.positions.insert(partition, offset);
        }
        Ok(())
    }
}
