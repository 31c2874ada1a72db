//! Listing the offsets of partitions, and fetching and committing the offsets of groups.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::future::join_all;
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::offset_fetch_response::OffsetFetchResponsePartition;
use kafka_protocol::messages::{
    GroupId, ListOffsetsRequest, OffsetCommitRequest, OffsetFetchRequest,
};
use millrace_ids::{Offset, Timestamp};
use millrace_lag::UNCHANGED_FOR_TAG;

use crate::error::check_code;
use crate::metadata::group_by_topic;
use crate::{Client, Error, Metadata, TopicPartition};

const EARLIEST_TIMESTAMP: i64 = -2;
const LATEST_TIMESTAMP: i64 = -1;

pub(crate) type Offsets = BTreeMap<TopicPartition, Offset>;

/// A position in a partition. A position outside the log selects the nearer end of the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OffsetSpec {
    Earliest,
    Latest,
    Offset(Offset),
    /// The first record with this timestamp or a later one.
    Timestamp(Timestamp),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IsolationLevel {
    ReadUncommitted = 0,
    /// The records of open and aborted transactions are not visible.
    ReadCommitted = 1,
}

#[derive(Clone, Debug)]
pub struct CommittedOffset {
    pub offset: Offset,
    pub metadata: String,
    /// How long the offset has stayed the same. Only Millrace reports this, in a tagged field.
    pub(crate) unchanged_for: Option<Duration>,
}

impl Client {
    /// Returns the offset that `spec` selects, or an error, for every one of `partitions`. The
    /// partitions of one leader share their requests.
    pub async fn list_offsets(
        &self,
        metadata: &Metadata,
        partitions: &[TopicPartition],
        spec: OffsetSpec,
        isolation: IsolationLevel,
    ) -> BTreeMap<TopicPartition, Result<Offset, Error>> {
        let list = |timestamp| self.list_offsets_at(metadata, partitions, timestamp, isolation);
        let start_timestamp = match spec {
            OffsetSpec::Earliest => return list(EARLIEST_TIMESTAMP).await,
            OffsetSpec::Latest => return list(LATEST_TIMESTAMP).await,
            OffsetSpec::Offset(_) => EARLIEST_TIMESTAMP,
            OffsetSpec::Timestamp(timestamp) => timestamp.0.max(0),
        };
        // The ends are listed first. Otherwise a record that arrived in between could be skipped.
        let ends = list(LATEST_TIMESTAMP).await;
        let starts = list(start_timestamp).await;
        let select = |start: Result<Offset, Error>, end: Result<Offset, Error>| {
            let start = start?;
            let end = end?;
            Ok(match spec {
                OffsetSpec::Offset(offset) => offset.min(end).max(start),
                // No record has that timestamp or a later one.
                _ if start.0 < 0 => end,
                _ => start,
            })
        };
        let bounds = starts.into_iter().zip(ends.into_values());
        bounds.map(|((partition, start), end)| (partition, select(start, end))).collect()
    }

    /// Like [`Client::list_offsets`], but with fresh metadata, and fails if any partition fails.
    pub(crate) async fn resolve_offsets(
        &self,
        partitions: &[TopicPartition],
        spec: OffsetSpec,
        isolation: IsolationLevel,
    ) -> Result<Offsets, Error> {
        let metadata = self.metadata_for(partitions.iter()).await?;
        let offsets = self.list_offsets(&metadata, partitions, spec, isolation).await;
        offsets.into_iter().map(|(partition, offset)| Ok((partition, offset?))).collect()
    }

    async fn list_offsets_at(
        &self,
        metadata: &Metadata,
        partitions: &[TopicPartition],
        timestamp: i64,
        isolation: IsolationLevel,
    ) -> BTreeMap<TopicPartition, Result<Offset, Error>> {
        let mut offsets = BTreeMap::new();
        let mut partitions_by_leader = BTreeMap::<_, Vec<_>>::new();
        for partition in partitions {
            // This error remains unless the leader's response covers the partition.
            let error = match metadata.leader(partition) {
                Ok(leader) => {
                    partitions_by_leader.entry(leader).or_default().push(partition);
                    Error::rejected(partition, Code::LeaderNotAvailable)
                }
                Err(error) => error,
            };
            offsets.insert(partition.clone(), Err(error));
        }
        let calls = partitions_by_leader.iter().map(|(leader, partitions)| async move {
            let request = list_offsets_request(partitions, timestamp, isolation);
            (partitions, self.call(leader, &request).await)
        });
        for (partitions, result) in join_all(calls).await {
            let response = match result {
                Ok(response) => response,
                Err(error) => {
                    for &partition in partitions {
                        offsets.insert(partition.clone(), Err(error.clone()));
                    }
                    continue;
                }
            };
            for topic in &response.topics {
                for listed in &topic.partitions {
                    let partition = TopicPartition {
                        topic: topic.name.as_str().into(),
                        index: listed.partition_index,
                    };
                    if let Some(entry) = offsets.get_mut(&partition) {
                        let checked = check_code(listed.error_code, None, || partition.to_string());
                        *entry = checked.map(|()| Offset(listed.offset));
                    }
                }
            }
        }
        offsets
    }

    /// Returns the committed offsets of `group`. With `require_stable`, it fails with a retriable
    /// error while an open transaction is about to change them.
    pub async fn committed_offsets(
        &self,
        group: &str,
        require_stable: bool,
    ) -> Result<BTreeMap<TopicPartition, CommittedOffset>, Error> {
        let request = OffsetFetchRequest::default()
            .with_group_id(group_id(group))
            .with_topics(None)
            .with_require_stable(require_stable)
            .with_unknown_tagged_field(UNCHANGED_FOR_TAG, Default::default());
        let coordinator = self.find_coordinator(group).await?;
        let response = self.call(&coordinator, &request).await?;
        check_code(response.error_code, None, || format!("the group {group:?}"))?;
        let mut offsets = BTreeMap::new();
        for topic in &response.topics {
            for fetched in &topic.partitions {
                let partition = TopicPartition {
                    topic: topic.name.as_str().into(),
                    index: fetched.partition_index,
                };
                check_code(fetched.error_code, None, || partition.to_string())?;
                if fetched.committed_offset < 0 {
                    continue;
                }
                let committed = CommittedOffset {
                    offset: Offset(fetched.committed_offset),
                    metadata: fetched.metadata.as_deref().unwrap_or_default().to_owned(),
                    unchanged_for: read_unchanged_for(fetched),
                };
                offsets.insert(partition, committed);
            }
        }
        Ok(offsets)
    }

    /// Commits `offsets`. `member` is a member id and a generation. Without it, the group must be
    /// empty.
    pub(crate) async fn commit_offsets(
        &self,
        coordinator: &str,
        group: &str,
        member: Option<(&str, i32)>,
        offsets: &Offsets,
    ) -> Result<(), Error> {
        let partitions = offsets.iter().map(|(partition, offset)| {
            let entry = OffsetCommitRequestPartition::default()
                .with_partition_index(partition.index)
                .with_committed_offset(offset.0);
            (partition, entry)
        });
        let topics = group_by_topic(partitions).map(|(name, partitions)| {
            OffsetCommitRequestTopic::default().with_name(name).with_partitions(partitions)
        });
        let (member, generation) = member.unwrap_or(("", -1));
        let request = OffsetCommitRequest::default()
            .with_group_id(group_id(group))
            .with_member_id(member.to_owned().into())
            .with_generation_id_or_member_epoch(generation)
            .with_topics(topics.collect());
        for topic in self.call(coordinator, &request).await?.topics {
            let subject =
                || format!("the offsets of the group {group:?} in {:?}", topic.name.as_str());
            for partition in &topic.partitions {
                check_code(partition.error_code, None, subject)?;
            }
        }
        Ok(())
    }
}

fn list_offsets_request(
    partitions: &[&TopicPartition],
    timestamp: i64,
    isolation: IsolationLevel,
) -> ListOffsetsRequest {
    let entries = partitions.iter().map(|&partition| {
        let entry = ListOffsetsPartition::default()
            .with_partition_index(partition.index)
            .with_timestamp(timestamp);
        (partition, entry)
    });
    let topics = group_by_topic(entries).map(|(name, partitions)| {
        ListOffsetsTopic::default().with_name(name).with_partitions(partitions)
    });
    ListOffsetsRequest::default()
        .with_replica_id((-1).into())
        .with_isolation_level(isolation as i8)
        .with_topics(topics.collect())
}

fn read_unchanged_for(partition: &OffsetFetchResponsePartition) -> Option<Duration> {
    let field = partition.unknown_tagged_fields.get(&UNCHANGED_FOR_TAG)?;
    let millis = i64::from_be_bytes(*field.first_chunk()?);
    Some(Duration::from_millis(millis.try_into().ok()?))
}

pub(crate) fn group_id(group: &str) -> GroupId {
    GroupId(group.to_owned().into())
}
