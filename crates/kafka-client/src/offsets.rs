//! Offsets: of partitions, and those that groups have committed.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::future::join_all;
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::{
    GroupId, ListOffsetsRequest, OffsetCommitRequest, OffsetFetchRequest,
};
use millrace_ids::{Offset, Timestamp};
use millrace_lag::UNCHANGED_FOR_TAG;

use crate::error::check;
use crate::metadata::by_topic;
use crate::{Client, Error, Metadata, TopicPartition};

const EARLIEST: i64 = -2;
const LATEST: i64 = -1;

pub(crate) type Offsets = BTreeMap<TopicPartition, Offset>;

/// Somewhere in a partition. What lies outside it stands for the nearer end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OffsetSpec {
    Earliest,
    Latest,
    Offset(Offset),
    /// The first record from then on.
    Timestamp(Timestamp),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IsolationLevel {
    ReadUncommitted = 0,
    /// Open and aborted transactions are left out.
    ReadCommitted = 1,
}

#[derive(Clone, Debug)]
pub struct CommittedOffset {
    pub offset: Offset,
    pub metadata: String,
    /// Only Millrace tells it.
    pub(crate) unchanged_for: Option<Duration>,
}

impl Client {
    /// Asks each leader once. There is an entry for every partition.
    pub async fn list_offsets(
        &self,
        metadata: &Metadata,
        partitions: &[TopicPartition],
        place: OffsetSpec,
        isolation: IsolationLevel,
    ) -> BTreeMap<TopicPartition, Result<Offset, Error>> {
        let list = |timestamp| self.list(metadata, partitions, timestamp, isolation);
        let (firsts, ends) = match place {
            OffsetSpec::Earliest => return list(EARLIEST).await,
            OffsetSpec::Latest => return list(LATEST).await,
            // The end first, or a record that came between the two would be passed over.
            OffsetSpec::Offset(_) | OffsetSpec::Timestamp(_) => {
                let ends = list(LATEST).await;
                (
                    list(if let OffsetSpec::Timestamp(time) = place {
                        time.0.max(0)
                    } else {
                        EARLIEST
                    })
                    .await,
                    ends,
                )
            }
        };
        let choose = |first: Offset, end: Offset| match place {
            OffsetSpec::Offset(offset) => offset.min(end).max(first),
            _ if first.0 < 0 => end,
            _ => first,
        };
        let both = firsts.into_iter().zip(ends.into_values());
        both.map(|((partition, first), end)| {
            (partition, first.and_then(|first| Ok(choose(first, end?))))
        })
        .collect()
    }

    /// The same, of all or of none.
    pub(crate) async fn all_offsets(
        &self,
        partitions: &[TopicPartition],
        place: OffsetSpec,
        isolation: IsolationLevel,
    ) -> Result<Offsets, Error> {
        let metadata = self.metadata_for(partitions.iter()).await?;
        let found = self.list_offsets(&metadata, partitions, place, isolation).await;
        found.into_iter().map(|(partition, offset)| Ok((partition, offset?))).collect()
    }

    async fn list(
        &self,
        metadata: &Metadata,
        partitions: &[TopicPartition],
        timestamp: i64,
        isolation: IsolationLevel,
    ) -> BTreeMap<TopicPartition, Result<Offset, Error>> {
        let (mut found, mut by_leader) = (BTreeMap::new(), BTreeMap::<_, Vec<_>>::new());
        for partition in partitions {
            let leader = metadata
                .leader(partition)
                .map(|it| by_leader.entry(it).or_default().push(partition));
            found.insert(
                partition.clone(),
                leader.and(Err(Error::refused(partition, Code::LeaderNotAvailable))),
            );
        }
        let calls = by_leader.iter().map(|(leader, led)| async move {
            let asked = led.iter().map(|&it| {
                (
                    it,
                    ListOffsetsPartition::default()
                        .with_partition_index(it.index)
                        .with_timestamp(timestamp),
                )
            });
            let topics = by_topic(asked).map(|(name, all)| {
                ListOffsetsTopic::default().with_name(name).with_partitions(all)
            });
            let request = ListOffsetsRequest::default()
                .with_replica_id((-1).into())
                .with_isolation_level(isolation as i8)
                .with_topics(topics.collect());
            (led, self.call(leader, &request).await)
        });
        for (led, answer) in join_all(calls).await {
            let topics = answer.map(|it| it.topics).unwrap_or_else(|error| {
                found.extend(led.iter().map(|&it| (it.clone(), Err(error.clone()))));
                Vec::new()
            });
            for (topic, it) in
                topics.iter().flat_map(|topic| topic.partitions.iter().map(move |it| (topic, it)))
            {
                let partition =
                    TopicPartition { topic: topic.name.as_str().into(), index: it.partition_index };
                let offset = check(it.error_code, None, || partition.to_string())
                    .map(|()| Offset(it.offset));
                found.entry(partition).and_modify(|entry| *entry = offset);
            }
        }
        found
    }

    /// With `is_stable` it fails, for now, while a transaction is about to change them.
    pub async fn committed_offsets(
        &self,
        group: &str,
        is_stable: bool,
    ) -> Result<BTreeMap<TopicPartition, CommittedOffset>, Error> {
        let request = OffsetFetchRequest::default()
            .with_group_id(group_id(group))
            .with_topics(None)
            .with_require_stable(is_stable)
            .with_unknown_tagged_field(UNCHANGED_FOR_TAG, Default::default());
        let answer = self.call(&self.coordinator(group).await?, &request).await?;
        check(answer.error_code, None, || format!("the group {group:?}"))?;
        let mut found = BTreeMap::new();
        for (topic, it) in answer
            .topics
            .iter()
            .flat_map(|topic| topic.partitions.iter().map(move |it| (topic, it)))
        {
            let partition =
                TopicPartition { topic: topic.name.as_str().into(), index: it.partition_index };
            check(it.error_code, None, || partition.to_string())?;
            let tagged =
                it.unknown_tagged_fields.get(&UNCHANGED_FOR_TAG).and_then(|it| it.first_chunk());
            let still_for = tagged
                .and_then(|&it| i64::from_be_bytes(it).try_into().ok())
                .map(Duration::from_millis);
            if it.committed_offset >= 0 {
                found.insert(
                    partition,
                    CommittedOffset {
                        offset: Offset(it.committed_offset),
                        metadata: it.metadata.as_deref().unwrap_or_default().to_owned(),
                        unchanged_for: still_for,
                    },
                );
            }
        }
        Ok(found)
    }

    /// `member` has its id and generation. Without one, the group must be empty.
    pub(crate) async fn commit(
        &self,
        coordinator: &str,
        group: &str,
        member: Option<(&str, i32)>,
        offsets: &Offsets,
    ) -> Result<(), Error> {
        let asked = offsets.iter().map(|(it, offset)| {
            (
                it,
                OffsetCommitRequestPartition::default()
                    .with_partition_index(it.index)
                    .with_committed_offset(offset.0),
            )
        });
        let topics = by_topic(asked).map(|(name, all)| {
            OffsetCommitRequestTopic::default().with_name(name).with_partitions(all)
        });
        let (member, generation) = member.unwrap_or(("", -1));
        let request = OffsetCommitRequest::default()
            .with_group_id(group_id(group))
            .with_member_id(member.to_owned().into())
            .with_generation_id_or_member_epoch(generation)
            .with_topics(topics.collect());
        let answer = self.call(coordinator, &request).await?;
        let mut all = answer
            .topics
            .iter()
            .flat_map(|topic| topic.partitions.iter().map(move |it| (topic, it)));
        all.try_for_each(|(topic, it)| {
            check(it.error_code, None, || {
                format!("the offsets of the group {group:?} in {:?}", topic.name.as_str())
            })
        })
    }
}

pub(crate) fn group_id(group: &str) -> GroupId {
    GroupId(group.to_owned().into())
}
