//! The task that fetches a set of partitions ahead of the consumer.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use kafka_protocol::ResponseError as Code;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

use super::Options;
use super::chunk::{FetchedRecords, Terms, fetch};
use crate::client::{Outage, RETRY_PAUSE};
use crate::offsets::Offsets;
use crate::{Client, Error, Metadata, OffsetSpec, TopicPartition};

const LONG_POLL: Duration = Duration::from_millis(500);
const PARTITION_BYTES: i32 = 1 << 20;

type Fetched = Result<Vec<(TopicPartition, Result<FetchedRecords, Error>)>, Error>;

pub(super) struct Reader {
    pub(super) client: Client,
    pub(super) options: Options,
    /// Of the partitions that no fetch is out for.
    pub(super) positions: Offsets,
    /// Where to stop, if anywhere.
    pub(super) ends: Offsets,
    pub(super) queue: mpsc::Sender<Result<FetchedRecords, Error>>,
}

impl Reader {
    /// The queue closes once every partition has reached its end.
    pub(super) async fn run(mut self) {
        if let Err(error) = self.read().await {
            _ = self.queue.send(Err(error)).await;
        }
    }

    async fn read(&mut self) -> Result<(), Error> {
        let all = Vec::from_iter(self.positions.keys().cloned());
        let (mut metadata, mut is_stale) = (Metadata::default(), true);
        let (mut fetches, mut busy, mut outage) =
            (JoinSet::new(), BTreeSet::new(), Outage::default());
        let mut pause = Duration::ZERO;
        for turn in 0.. {
            self.positions.retain(|it, offset| self.ends.get(it).is_none_or(|end| *offset < *end));
            if self.positions.is_empty() && fetches.is_empty() {
                break;
            }
            if std::mem::take(&mut is_stale) {
                sleep(std::mem::replace(&mut pause, RETRY_PAUSE)).await;
                match self.client.metadata_for(all.iter()).await {
                    Ok(fresh) => metadata = fresh,
                    Err(error) => outage.note(&passing(error)?),
                }
            }
            let mut due = BTreeMap::<&str, Offsets>::new();
            for (partition, &offset) in &self.positions {
                match metadata.leader(partition) {
                    Ok(leader) if busy.contains(leader) => {}
                    Ok(leader) => {
                        _ = due.entry(leader).or_default().insert(partition.clone(), offset)
                    }
                    Err(error) => {
                        outage.note(&passing(error)?);
                        is_stale = true;
                    }
                }
            }
            for (leader, positions) in due {
                self.positions.retain(|it, _| !positions.contains_key(it));
                busy.insert(leader.to_owned());
                fetches.spawn(self.poll(leader.to_owned(), positions, turn));
            }
            let Some(first) = fetches.join_next().await else { continue };
            for done in std::iter::once(first)
                .chain(Vec::from_iter(std::iter::from_fn(|| fetches.try_join_next())))
            {
                let (leader, positions, fetched) = done.expect("a panic ends the process");
                busy.remove(&leader);
                self.positions.extend(positions);
                match self.take(fetched).await {
                    Ok(()) if !is_stale => outage.end(),
                    Ok(()) => {}
                    Err(error) => {
                        outage.note(&passing(error)?);
                        is_stale = true;
                    }
                }
            }
        }
        Ok(())
    }

    fn poll(
        &self,
        leader: String,
        positions: Offsets,
        turn: usize,
    ) -> impl Future<Output = (String, Offsets, Fetched)> + use<> {
        let (client, Options { isolation, poll_interval, .. }) =
            (self.client.clone(), &self.options);
        let max_wait = poll_interval.map_or(LONG_POLL, |_| Duration::ZERO);
        let terms = Terms { isolation: *isolation, max_wait, partition_bytes: PARTITION_BYTES };
        // A paced poll waits first, but for the very first, so that what it brings is not held back.
        let begin = Instant::now() + poll_interval.filter(|_| turn > 0).unwrap_or_default();
        async move {
            if begin > Instant::now() {
                sleep_until(begin).await;
            }
            let fetched = fetch(&client, &leader, &positions, turn, terms).await;
            (leader, positions, fetched)
        }
    }

    /// Queues all that came, and then fails with the worst of what did not.
    async fn take(&mut self, fetched: Fetched) -> Result<(), Error> {
        let mut outcome = Ok(());
        for (partition, chunk) in fetched? {
            let taken = match chunk {
                Ok(chunk) => {
                    self.pass_on(chunk).await;
                    Ok(())
                }
                Err(error) if error.code() == Some(Code::OffsetOutOfRange) => {
                    self.relocate(partition).await
                }
                Err(error) => Err(error),
            };
            if taken.is_err() && outcome.as_ref().err().is_none_or(Error::is_retriable) {
                outcome = taken;
            }
        }
        outcome
    }

    async fn pass_on(&mut self, mut chunk: FetchedRecords) {
        self.positions.insert(chunk.partition.clone(), chunk.offsets.end);
        chunk.offsets.end =
            chunk.offsets.end.min(*self.ends.get(&chunk.partition).unwrap_or(&chunk.offsets.end));
        if !chunk.offsets.is_empty() {
            _ = self.queue.send(Ok(chunk)).await;
        }
    }

    async fn relocate(&mut self, partition: TopicPartition) -> Result<(), Error> {
        let (lost, one) = (self.positions[&partition], [partition]);
        for (partition, offset) in
            self.client.all_offsets(&one, OffsetSpec::Offset(lost), self.options.isolation).await?
        {
            tracing::warn!("{partition} does not have offset {lost}: going on from {offset}");
            self.positions.insert(partition, offset);
        }
        Ok(())
    }
}

/// Gives back an error that is worth another try, and fails with any other.
pub(super) fn passing(error: Error) -> Result<Error, Error> {
    if error.is_retriable() { Ok(error) } else { Err(error) }
}
