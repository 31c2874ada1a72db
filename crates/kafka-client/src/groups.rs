//! Admin requests for consumer groups: describing them and their lag, resetting their offsets, and
//! deleting them.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::future::try_join_all;
use futures::{StreamExt, stream};
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::{
    ConsumerGroupDescribeRequest, DeleteGroupsRequest, DescribeGroupsRequest, ListGroupsRequest,
};
use millrace_ids::Offset;
use millrace_lag::Lag;

use crate::consumer::{assignment, first_timestamp};
use crate::error::check_code;
use crate::offsets::group_id;
use crate::{Client, Error, IsolationLevel, Metadata, OffsetSpec, TopicPartition};

const MAX_CONCURRENT_FETCHES: usize = 8;

#[derive(Clone, Debug)]
pub struct Group {
    pub state: String,
    pub members: Vec<Member>,
}

#[derive(Clone, Debug)]
pub struct Member {
    pub id: String,
    pub client_id: String,
    pub host: String,
    pub partitions: Vec<TopicPartition>,
}

#[derive(Clone, Debug)]
pub struct PartitionLag {
    pub committed_offset: Offset,
    /// The lag, or the error that prevented reading the partition's offsets.
    pub lag: Result<Lag, Error>,
    /// Reading the `age` of the lag needs more permissions than the rest, so it can fail alone.
    pub is_age_known: bool,
}

impl Client {
    /// Returns the id and the state of every group.
    pub async fn list_groups(&self) -> Result<BTreeMap<String, String>, Error> {
        self.retry(|| async {
            let metadata = self.metadata(Some(&[]), false).await?;
            let request = ListGroupsRequest::default();
            let calls =
                metadata.brokers.values().map(|broker| self.call(&broker.address, &request));
            let mut states = BTreeMap::new();
            for response in try_join_all(calls).await? {
                check_code(response.error_code, None, || "the groups".into())?;
                for group in response.groups {
                    states.insert(group.group_id.to_string(), group.group_state.to_string());
                }
            }
            Ok(states)
        })
        .await
    }

    pub async fn describe_group(&self, id: &str) -> Result<Group, Error> {
        self.retry(|| async {
            let coordinator = self.find_coordinator(id).await?;
            match self.describe_classic_group(&coordinator, id).await? {
                Some(group) => Ok(group),
                None => self.describe_consumer_group(&coordinator, id).await,
            }
        })
        .await
    }

    /// Returns `None` if no group of the classic protocol has this id.
    async fn describe_classic_group(
        &self,
        coordinator: &str,
        id: &str,
    ) -> Result<Option<Group>, Error> {
        let request = DescribeGroupsRequest::default().with_groups(vec![group_id(id)]);
        let mut response = self.call(coordinator, &request).await?;
        let Some(group) = response.groups.pop() else { return Ok(None) };
        check_code(group.error_code, None, || format!("the group {id:?}"))?;
        if group.group_state.as_str() == "Dead" {
            return Ok(None);
        }
        let members = group.members.into_iter().map(|member| Member {
            id: member.member_id.to_string(),
            client_id: member.client_id.to_string(),
            host: member.client_host.trim_start_matches('/').to_owned(),
            partitions: assignment::decode_assignment(&member.member_assignment)
                .unwrap_or_default(),
        });
        Ok(Some(Group { state: group.group_state.to_string(), members: members.collect() }))
    }

    /// Describes a group of the consumer protocol (KIP-848).
    async fn describe_consumer_group(&self, coordinator: &str, id: &str) -> Result<Group, Error> {
        let not_found = || Error::rejected(format_args!("the group {id:?}"), Code::GroupIdNotFound);
        let request = ConsumerGroupDescribeRequest::default().with_group_ids(vec![group_id(id)]);
        let group = match self.call(coordinator, &request).await {
            Err(Error::Unsupported { .. }) => return Err(not_found()),
            response => response?.groups.pop().ok_or_else(not_found)?,
        };
        check_code(group.error_code, None, || format!("the group {id:?}"))?;
        let members = group.members.into_iter().map(|member| {
            let partitions = member.assignment.topic_partitions.iter().flat_map(|topic| {
                topic
                    .partitions
                    .iter()
                    .map(|&index| TopicPartition { topic: topic.topic_name.as_str().into(), index })
            });
            Member {
                id: member.member_id.to_string(),
                client_id: member.client_id.to_string(),
                host: member.client_host.trim_start_matches('/').to_owned(),
                partitions: partitions.collect(),
            }
        });
        Ok(Group { state: group.group_state.to_string(), members: members.collect() })
    }

    /// Returns the group's lag on each partition for which it has a committed offset.
    pub async fn lag(
        &self,
        id: &str,
        group: &Group,
    ) -> Result<BTreeMap<TopicPartition, PartitionLag>, Error> {
        let committed = self.retry(|| self.committed_offsets(id, false)).await?;
        let partitions = Vec::from_iter(committed.keys().cloned());
        let metadata = &self.metadata_for(partitions.iter()).await?;
        let list =
            |spec| self.list_offsets(metadata, &partitions, spec, IsolationLevel::ReadUncommitted);
        let (starts, ends) = tokio::join!(list(OffsetSpec::Earliest), list(OffsetSpec::Latest));
        // All three maps have the same keys.
        let offsets = committed.into_iter().zip(starts.into_values().zip(ends.into_values()));
        let lags = stream::iter(offsets).map(|((partition, committed), (start, end))| async move {
            let mut lag = start.and_then(|log_start_offset| {
                Ok(Lag {
                    committed_offset: committed.offset,
                    log_start_offset,
                    high_watermark: end?,
                    age: None,
                    unchanged_for: committed.unchanged_for,
                    has_members: !group.members.is_empty(),
                })
            });
            let is_age_known = match &mut lag {
                Ok(lag) => self.fill_in_age(metadata, &partition, lag).await.is_ok(),
                Err(_) => false,
            };
            (partition, PartitionLag { committed_offset: committed.offset, lag, is_age_known })
        });
        Ok(lags.buffer_unordered(MAX_CONCURRENT_FETCHES).collect().await)
    }

    /// Sets `lag.age` to the age of the first record that the group has not consumed, if any.
    async fn fill_in_age(
        &self,
        metadata: &Metadata,
        partition: &TopicPartition,
        lag: &mut Lag,
    ) -> Result<(), Error> {
        if lag.records() == 0 {
            return Ok(());
        }
        let unread = lag.committed_offset.max(lag.log_start_offset)..lag.high_watermark;
        if let Some(timestamp) = first_timestamp(self, metadata, partition, unread).await? {
            let age_ms = self.runtime().local_time().0.saturating_sub(timestamp.0).max(0);
            lag.age = Some(Duration::from_millis(age_ms as u64));
        }
        Ok(())
    }

    /// Returns the committed offset, and the offset that `spec` selects, for each partition of
    /// `topics`. If `topics` is empty, it covers each partition that has a committed offset.
    pub async fn plan_reset(
        &self,
        id: &str,
        topics: &[String],
        spec: OffsetSpec,
    ) -> Result<BTreeMap<TopicPartition, (Option<Offset>, Offset)>, Error> {
        let committed = self.retry(|| self.committed_offsets(id, false)).await?;
        let mut partitions = Vec::new();
        if topics.is_empty() {
            partitions.extend(committed.keys().cloned());
        }
        let metadata = self.metadata(Some(topics), false).await?;
        for topic in topics {
            partitions.extend(metadata.partitions(topic)?);
        }
        partitions.sort();
        partitions.dedup();
        let targets = self
            .retry(|| self.resolve_offsets(&partitions, spec, IsolationLevel::ReadCommitted))
            .await?;
        let planned = targets.into_iter().map(|(partition, target)| {
            let current = committed.get(&partition).map(|committed| committed.offset);
            (partition, (current, target))
        });
        Ok(planned.collect())
    }

    /// Commits `offsets` for a group, which must have no members.
    pub async fn alter_group_offsets(
        &self,
        id: &str,
        offsets: &BTreeMap<TopicPartition, Offset>,
    ) -> Result<(), Error> {
        self.retry(|| async {
            let coordinator = self.find_coordinator(id).await?;
            self.commit_offsets(&coordinator, id, None, offsets).await
        })
        .await
    }

    pub async fn delete_group(&self, id: &str) -> Result<(), Error> {
        let request = DeleteGroupsRequest::default().with_groups_names(vec![group_id(id)]);
        let coordinator = self.retry(|| self.find_coordinator(id)).await?;
        for result in self.call(&coordinator, &request).await?.results {
            check_code(result.error_code, None, || format!("the group {id:?}"))?;
        }
        Ok(())
    }
}
