//! A consumer that reads topics, alone or as a member of a group.
//!
//! A group commits only what was passed to [`Consumer::mark_processed`]. After a crash a record may
//! therefore be read twice, but it is never skipped.

pub(crate) mod assignment;
mod fetch;
mod fetcher;
mod member;

use std::time::Duration;

use kafka_protocol::ResponseError as Code;
use millrace_ids::Offset;
use regex::bytes::Regex;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::sleep;

pub(crate) use fetch::first_timestamp;
pub use fetch::{FetchedRecords, Record};

use crate::client::RETRY_BACKOFF;
use crate::offsets::Offsets;
use crate::outage::OutageLogger;
use crate::{Client, Error, IsolationLevel, OffsetSpec, TopicPartition};
use fetcher::Fetcher;
use member::Member;

/// How many [`FetchedRecords`] are fetched ahead. Each holds about one mebibyte at most.
const PREFETCH_QUEUE_LENGTH: usize = 16;
/// How often the consumer looks for new topics and partitions.
const METADATA_REFRESH_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Clone, Debug)]
pub struct Options {
    pub topics: Subscription,
    /// For a consumer without a group, the partitions to read from each topic. Empty means all.
    pub partitions: Vec<i32>,
    pub group: Option<String>,
    /// Where to start in a partition that has no committed offset. A partition that is created
    /// later is read from its beginning.
    pub start_from: OffsetSpec,
    /// Whether to stop at the end offset that each partition had when it was first assigned.
    pub until_end: bool,
    pub isolation: IsolationLevel,
    /// If set, the consumer pauses this long between fetches from a broker, and does not long-poll.
    pub poll_interval: Option<Duration>,
}

#[derive(Clone, Debug)]
pub enum Subscription {
    Named(Vec<String>),
    /// The topics that match any of these patterns, except internal topics.
    Matching(Vec<Regex>),
}

#[derive(Debug)]
pub struct Consumer {
    client: Client,
    options: Options,
    member: Option<Member>,
    /// The subscribed partitions that existed when the consumer started, in sorted order.
    initial_partitions: Vec<TopicPartition>,
    /// For each assigned partition, the offset that follows the last processed record.
    positions: Offsets,
    /// The offsets at which to stop, if [`Options::until_end`] is set.
    end_offsets: Offsets,
    /// The fetched records, or `None` until partitions have been assigned.
    queue: Option<mpsc::Receiver<Result<FetchedRecords, Error>>>,
    fetch_task: JoinSet<()>,
    /// The heartbeat and metadata tasks. When one of them ends, the partitions are assigned again.
    rebalance_triggers: JoinSet<Result<(), Error>>,
}

impl Consumer {
    /// Starts a consumer. Fails if a named topic does not exist.
    pub async fn start(client: Client, options: Options) -> Result<Consumer, Error> {
        let initial_partitions = client.retry(|| subscribed_partitions(&client, &options)).await?;
        let member = options.group.clone().map(|group| Member::new(client.clone(), group));
        Ok(Consumer {
            client,
            options,
            member,
            initial_partitions,
            positions: Offsets::new(),
            end_offsets: Offsets::new(),
            queue: None,
            fetch_task: JoinSet::new(),
            rebalance_triggers: JoinSet::new(),
        })
    }

    /// Returns the next records, and retries through any outage. The caller must pass their end to
    /// [`Consumer::mark_processed`] before it calls this again.
    pub async fn next(&mut self) -> Result<Option<FetchedRecords>, Error> {
        loop {
            let Some(queue) = &mut self.queue else {
                self.acquire_partitions().await?;
                continue;
            };
            let until_end = self.options.until_end;
            let records = async {
                match queue.recv().await {
                    None if !until_end => std::future::pending().await,
                    records => records.transpose(),
                }
            };
            tokio::select! {
                biased;
                Some(ended) = self.rebalance_triggers.join_next() => ended.expect("a panic ends the process")?,
                records = records => return records,
            }
            if let Err(error) = self.release_partitions().await {
                tracing::warn!(
                    "some records may be read twice: {}",
                    error.to_string().escape_debug()
                );
            }
        }
    }

    /// Notes that all records before `next` have been processed, so that the offset may be
    /// committed.
    pub fn mark_processed(&mut self, partition: &TopicPartition, next: Offset) {
        self.positions.insert(partition.clone(), next);
        if let Some(member) = &self.member {
            member.uncommitted.lock().insert(partition.clone(), next);
        }
    }

    /// Returns how many offsets are left to process, if [`Options::until_end`] is set.
    pub fn remaining(&self) -> u64 {
        let mut remaining = 0;
        for (partition, position) in &self.positions {
            if let Some(end_offset) = self.end_offsets.get(partition) {
                remaining += (end_offset.0 - position.0).max(0) as u64;
            }
        }
        remaining
    }

    /// Commits the processed offsets, and leaves the group.
    pub async fn close(mut self) -> Result<(), Error> {
        let committed = self.release_partitions().await;
        if let Some(member) = &self.member {
            member.leave().await;
        }
        committed
    }

    async fn release_partitions(&mut self) -> Result<(), Error> {
        self.queue = None;
        self.fetch_task.shutdown().await;
        // The heartbeat task is still running. If it were stopped in the middle of a commit, that
        // commit could reach the broker after this one.
        let committed = match &self.member {
            Some(member) => member.commit().await,
            None => Ok(()),
        };
        self.rebalance_triggers.shutdown().await;
        committed
    }

    async fn acquire_partitions(&mut self) -> Result<(), Error> {
        let mut outage = OutageLogger::default();
        loop {
            match self.try_acquire_partitions().await {
                Ok(true) => {
                    outage.record_success();
                    return Ok(());
                }
                Ok(false) => {}
                Err(error) => {
                    outage.record_if_retriable(error)?;
                    sleep(RETRY_BACKOFF * 5).await;
                }
            }
        }
    }

    /// Joins the group if there is one, finds the position in each assigned partition, and starts
    /// the background tasks. Returns false if the member must join again.
    async fn try_acquire_partitions(&mut self) -> Result<bool, Error> {
        let client = &self.client;
        let subscribed_now = subscribed_partitions(client, &self.options).await?;
        let mut assigned = subscribed_now.clone();
        let mut known_positions = self.positions.clone();
        if let Some(member) = &mut self.member {
            let mut topics = match &self.options.topics {
                Subscription::Named(names) => names.clone(),
                Subscription::Matching(_) => {
                    subscribed_now.iter().map(|partition| partition.topic.to_string()).collect()
                }
            };
            topics.dedup();
            let Some(assignment) = member.join(&topics).await? else { return Ok(false) };
            assigned = assignment;
            let committed = client.retry(|| client.committed_offsets(&member.group, true)).await?;
            for (partition, committed) in committed {
                known_positions.insert(partition, committed.offset);
            }
        }

        let mut positions = Offsets::new();
        let mut without_position = Vec::new();
        let mut without_end = Vec::new();
        for partition in assigned {
            if self.options.until_end && !self.end_offsets.contains_key(&partition) {
                without_end.push(partition.clone());
            }
            match known_positions.get(&partition) {
                Some(&offset) => _ = positions.insert(partition, offset),
                None => without_position.push(partition),
            }
        }
        let (initial, created_later): (Vec<_>, Vec<_>) = without_position
            .into_iter()
            .partition(|partition| self.initial_partitions.binary_search(partition).is_ok());
        let mut start_offsets = self.resolve_offsets(&initial, self.options.start_from).await?;
        start_offsets.extend(self.resolve_offsets(&created_later, OffsetSpec::Earliest).await?);
        let new_end_offsets = self.resolve_offsets(&without_end, OffsetSpec::Latest).await?;
        self.end_offsets.extend(new_end_offsets);
        positions.extend(start_offsets.clone());
        self.positions = positions.clone();

        let (sender, receiver) = mpsc::channel(PREFETCH_QUEUE_LENGTH);
        let fetcher = Fetcher {
            client: self.client.clone(),
            options: self.options.clone(),
            positions,
            end_offsets: self.end_offsets.clone(),
            queue: sender,
        };
        self.fetch_task.spawn(fetcher.run());
        self.rebalance_triggers.spawn(wait_for_partition_change(
            self.client.clone(),
            self.options.clone(),
            subscribed_now,
        ));
        if let Some(member) = &self.member {
            // The start offsets are committed too. Otherwise the next owner would look up the latest
            // offset again, and skip the records that have arrived since.
            member.uncommitted.lock().extend(start_offsets);
            self.rebalance_triggers.spawn(member.clone().run_heartbeats());
        }
        self.queue = Some(receiver);
        Ok(true)
    }

    async fn resolve_offsets(
        &self,
        partitions: &[TopicPartition],
        spec: OffsetSpec,
    ) -> Result<Offsets, Error> {
        let client = &self.client;
        client.retry(|| client.resolve_offsets(partitions, spec, self.options.isolation)).await
    }
}

/// Returns the partitions that the subscription currently covers, in sorted order.
async fn subscribed_partitions(
    client: &Client,
    options: &Options,
) -> Result<Vec<TopicPartition>, Error> {
    let (metadata, mut names) = match &options.topics {
        Subscription::Named(names) => (client.metadata(Some(names), false).await?, names.clone()),
        Subscription::Matching(patterns) => {
            let metadata = client.metadata(None, false).await?;
            let mut names = Vec::new();
            for (name, topic) in &metadata.topics {
                let is_user_topic = topic.as_ref().is_ok_and(|topic| !topic.is_internal);
                if is_user_topic && patterns.iter().any(|pattern| pattern.is_match(name.as_bytes()))
                {
                    names.push(name.clone());
                }
            }
            (metadata, names)
        }
    };
    names.sort();
    names.dedup();
    let selected = &options.partitions;
    let mut all_partitions = Vec::new();
    for name in names {
        let mut partitions = metadata.partitions(&name)?;
        let missing = selected.iter().find(|&&index| partitions.get(index as usize).is_none());
        if let Some(index) = missing {
            let subject = format!("partition {index} of {name:?}");
            return Err(Error::rejected(subject, Code::UnknownTopicOrPartition));
        }
        partitions.retain(|partition| selected.is_empty() || selected.contains(&partition.index));
        all_partitions.extend(partitions);
    }
    Ok(all_partitions)
}

/// Returns when the subscribed partitions differ from `before`. Fails if a named topic is missing
/// twice in a row.
async fn wait_for_partition_change(
    client: Client,
    options: Options,
    before: Vec<TopicPartition>,
) -> Result<(), Error> {
    let mut was_missing = false;
    loop {
        sleep(METADATA_REFRESH_INTERVAL).await;
        match subscribed_partitions(&client, &options).await {
            Ok(now) if now != before => return Ok(()),
            Err(error) if error.code() == Some(Code::UnknownTopicOrPartition) => {
                if was_missing {
                    return Err(error);
                }
                was_missing = true;
            }
            _ => was_missing = false,
        }
    }
}
