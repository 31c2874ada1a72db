//! Reading topics, alone or in a group.
//!
//! A group's offsets follow [`Consumer::mark_processed`] alone, so a record may be read twice after a crash,
//! and is never passed over.

pub(crate) mod assignment;
mod chunk;
mod member;
mod reader;

use std::collections::BTreeMap;
use std::time::Duration;

use kafka_protocol::ResponseError as Code;
use millrace_ids::Offset;
use regex::bytes::Regex;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::sleep;

pub(crate) use chunk::first_timestamp;
pub use chunk::{FetchedRecords, Record};

use crate::client::{Outage, RETRY_PAUSE, patiently};
use crate::offsets::Offsets;
use crate::{Client, Error, IsolationLevel, OffsetSpec, TopicPartition};
use member::Member;
use reader::{Reader, passing};

/// Each of about a mebibyte at most.
const PREFETCHED_CHUNKS: usize = 16;
/// After which new topics and partitions are noticed.
const WATCH_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Clone, Debug)]
pub struct Options {
    pub topics: Subscription,
    /// Without a group: only these partitions of each topic, if any are given.
    pub partitions: Vec<i32>,
    pub group: Option<String>,
    /// For partitions on which the group has no offset. Those made later are read from their start.
    pub start_from: OffsetSpec,
    /// Stops where each partition ended when it was first taken up.
    pub until_end: bool,
    pub isolation: IsolationLevel,
    /// A pause between polls of a broker, in place of long polls.
    pub poll_interval: Option<Duration>,
}

#[derive(Clone, Debug)]
pub enum Subscription {
    Named(Vec<String>),
    /// Those that match any of these. Internal topics never do.
    Matching(Vec<Regex>),
}

#[derive(Debug)]
pub struct Consumer {
    client: Client,
    options: Options,
    member: Option<Member>,
    /// All that was subscribed to at the start.
    original: Vec<TopicPartition>,
    /// Of the partitions held now: the offsets after what is done.
    positions: Offsets,
    ends: Offsets,
    queue: Option<mpsc::Receiver<Result<FetchedRecords, Error>>>,
    reading: JoinSet<()>,
    /// When any of these ends, the partitions are shared out anew.
    watching: JoinSet<Result<(), Error>>,
}

impl Consumer {
    /// Fails if a topic that is named is not there.
    pub async fn start(client: Client, options: Options) -> Result<Consumer, Error> {
        let original = patiently(|| subscribed(&client, &options)).await?;
        let member = options.group.clone().map(|group| Member::new(client.clone(), group));
        let (positions, ends, reading, watching) = Default::default();
        Ok(Consumer {
            client,
            options,
            member,
            original,
            positions,
            ends,
            queue: None,
            reading,
            watching,
        })
    }

    /// Outlasts any outage. Each chunk must be [`Consumer::mark_processed`] before the next is asked for.
    pub async fn next(&mut self) -> Result<Option<FetchedRecords>, Error> {
        loop {
            let Some(queue) = &mut self.queue else {
                self.take_up().await?;
                continue;
            };
            let until_end = self.options.until_end;
            let chunk = async {
                match queue.recv().await {
                    None if !until_end => std::future::pending().await,
                    chunk => chunk.transpose(),
                }
            };
            tokio::select! {
                biased;
                Some(ended) = self.watching.join_next() => ended.expect("a panic ends the process")?,
                chunk = chunk => return chunk,
            }
            if let Err(error) = self.lay_down().await {
                tracing::warn!(
                    "some records may be read twice: {}",
                    error.to_string().escape_debug()
                );
            }
        }
    }

    /// All before `next` has been dealt with, and may be committed.
    pub fn mark_processed(&mut self, partition: &TopicPartition, next: Offset) {
        self.positions.insert(partition.clone(), next);
        if let Some(member) = &self.member {
            member.uncommitted.lock().insert(partition.clone(), next);
        }
    }

    /// How many offsets are left, with `until_end`.
    pub fn remaining(&self) -> u64 {
        let left =
            self.positions.iter().filter_map(|(it, next)| Some(self.ends.get(it)?.0 - next.0));
        left.map(|count| count.max(0) as u64).sum()
    }

    /// Commits what is done, and leaves the group.
    pub async fn close(mut self) -> Result<(), Error> {
        let committed = self.lay_down().await;
        if let Some(member) = &self.member {
            member.leave().await;
        }
        committed
    }

    async fn lay_down(&mut self) -> Result<(), Error> {
        self.queue = None;
        self.reading.shutdown().await;
        // While the heartbeats last, so that no commit of theirs is cut short and lands after this.
        let committed = match &self.member {
            Some(member) => member.commit().await,
            None => Ok(()),
        };
        self.watching.shutdown().await;
        committed
    }

    async fn take_up(&mut self) -> Result<(), Error> {
        let mut outage = Outage::default();
        loop {
            match self.try_take_up().await {
                Ok(true) => {
                    outage.end();
                    return Ok(());
                }
                Ok(false) => {}
                Err(error) => {
                    outage.note(&passing(error)?);
                    sleep(RETRY_PAUSE * 5).await;
                }
            }
        }
    }

    /// Returns false if the group asks for another try.
    async fn try_take_up(&mut self) -> Result<bool, Error> {
        let (client, Options { start_from: from, isolation, until_end, .. }) =
            (&self.client.clone(), self.options.clone());
        let all = subscribed(client, &self.options).await?;
        let (mut held, mut known) = (all.clone(), self.positions.clone());
        if let Some(member) = &mut self.member {
            let mut topics = match &self.options.topics {
                Subscription::Named(names) => names.clone(),
                Subscription::Matching(_) => all.iter().map(|it| it.topic.to_string()).collect(),
            };
            topics.dedup();
            let Some(assigned) = member.join(&topics).await? else { return Ok(false) };
            let committed = patiently(|| client.committed_offsets(&member.group, true)).await?;
            known.extend(committed.into_iter().map(|(it, committed)| (it, committed.offset)));
            held = assigned;
        }
        let mut positions =
            Offsets::from_iter(held.iter().filter_map(|it| Some((it.clone(), *known.get(it)?))));
        let unplaced = held.iter().filter(|it| !known.contains_key(it)).cloned();
        let (old, new): (Vec<_>, Vec<_>) =
            unplaced.partition(|it| self.original.binary_search(it).is_ok());
        let unended = Vec::from_iter(
            held.iter().filter(|it| until_end && !self.ends.contains_key(it)).cloned(),
        );
        let mut placed = BTreeMap::new();
        for (partitions, place) in [(old, from), (new, OffsetSpec::Earliest)] {
            placed.extend(patiently(|| client.all_offsets(&partitions, place, isolation)).await?);
        }
        self.ends.extend(
            patiently(|| client.all_offsets(&unended, OffsetSpec::Latest, isolation)).await?,
        );
        positions.extend(placed.clone());
        self.positions = positions.clone();

        let (queue, chunks) = mpsc::channel(PREFETCHED_CHUNKS);
        let (options, ends) = (self.options.clone(), self.ends.clone());
        self.reading
            .spawn(Reader { client: client.clone(), options, positions, ends, queue }.run());
        self.watching.spawn(await_change(client.clone(), self.options.clone(), all));
        if let Some(member) = &self.member {
            // Or the next owner would look for the end anew, and pass over what has come since.
            member.uncommitted.lock().extend(placed);
            self.watching.spawn(member.clone().keep_up());
        }
        self.queue = Some(chunks);
        Ok(true)
    }
}

/// In order.
async fn subscribed(client: &Client, options: &Options) -> Result<Vec<TopicPartition>, Error> {
    let (metadata, mut names) = match &options.topics {
        Subscription::Named(names) => (client.metadata(Some(names), false).await?, names.clone()),
        Subscription::Matching(patterns) => {
            let matches = |name: &&String| patterns.iter().any(|it| it.is_match(name.as_bytes()));
            let metadata = client.metadata(None, false).await?;
            let open = metadata
                .topics
                .iter()
                .filter(|(_, it)| it.as_ref().is_ok_and(|it| !it.is_internal));
            let names = open.map(|(name, _)| name).filter(matches).cloned().collect();
            (metadata, names)
        }
    };
    names.sort();
    names.dedup();
    let mut all = Vec::new();
    for name in names {
        let partitions = metadata.partitions(&name)?;
        if let Some(index) =
            options.partitions.iter().find(|&&it| partitions.get(it as usize).is_none())
        {
            return Err(Error::refused(
                format_args!("partition {index} of {name:?}"),
                Code::UnknownTopicOrPartition,
            ));
        }
        all.extend(
            partitions.into_iter().filter(|it| {
                options.partitions.is_empty() || options.partitions.contains(&it.index)
            }),
        );
    }
    Ok(all)
}

/// Fails once a topic that is named has been missing twice in a row.
async fn await_change(
    client: Client,
    options: Options,
    before: Vec<TopicPartition>,
) -> Result<(), Error> {
    let mut was_missing = false;
    loop {
        sleep(WATCH_INTERVAL).await;
        match subscribed(&client, &options).await {
            Ok(now) if now != before => return Ok(()),
            Err(error) if error.code() == Some(Code::UnknownTopicOrPartition) => {
                if std::mem::replace(&mut was_missing, true) {
                    return Err(error);
                }
            }
            _ => was_missing = false,
        }
    }
}
