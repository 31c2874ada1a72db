//! Looking at consumer groups and their lag, and resetting or deleting them.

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

use crate::client::patiently;
use crate::consumer::{assignment, first_timestamp};
use crate::error::check;
use crate::offsets::group_id;
use crate::{Client, Error, IsolationLevel, OffsetSpec, TopicPartition};

const MAX_READS_TOGETHER: usize = 8;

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
    /// Its `age` is the exception: reading it takes more rights than the rest.
    pub lag: Result<Lag, Error>,
    pub is_age_known: bool,
}

impl Client {
    /// Each with its state.
    pub async fn list_groups(&self) -> Result<BTreeMap<String, String>, Error> {
        patiently(|| async {
            let (metadata, request) =
                (self.metadata(Some(&[]), false).await?, ListGroupsRequest::default());
            let answers =
                try_join_all(metadata.brokers.values().map(|it| self.call(&it.address, &request)))
                    .await?;
            answers.iter().try_for_each(|it| check(it.error_code, None, || "the groups".into()))?;
            let groups = answers.into_iter().flat_map(|it| it.groups);
            Ok(groups.map(|it| (it.group_id.to_string(), it.group_state.to_string())).collect())
        })
        .await
    }

    pub async fn describe_group(&self, id: &str) -> Result<Group, Error> {
        patiently(|| async {
            let coordinator = self.coordinator(id).await?;
            match self.classic_group(&coordinator, id).await? {
                Some(group) => Ok(group),
                None => self.consumer_group(&coordinator, id).await,
            }
        })
        .await
    }

    async fn classic_group(&self, coordinator: &str, id: &str) -> Result<Option<Group>, Error> {
        let mut answer = self
            .call(coordinator, &DescribeGroupsRequest::default().with_groups(vec![group_id(id)]))
            .await?;
        let Some(group) = answer.groups.pop() else { return Ok(None) };
        check(group.error_code, None, || format!("the group {id:?}"))?;
        let members = group.members.into_iter().map(|it| Member {
            id: it.member_id.to_string(),
            client_id: it.client_id.to_string(),
            host: it.client_host.trim_start_matches('/').to_owned(),
            partitions: assignment::read_assignment(&it.member_assignment).unwrap_or_default(),
        });
        let found = Group { state: group.group_state.to_string(), members: members.collect() };
        Ok(Some(found).filter(|it| it.state != "Dead"))
    }

    async fn consumer_group(&self, coordinator: &str, id: &str) -> Result<Group, Error> {
        let absent = || Error::refused(format_args!("the group {id:?}"), Code::GroupIdNotFound);
        let request = ConsumerGroupDescribeRequest::default().with_group_ids(vec![group_id(id)]);
        let group = match self.call(coordinator, &request).await {
            Err(Error::Unsupported { .. }) => return Err(absent()),
            answer => answer?.groups.pop().ok_or_else(absent)?,
        };
        check(group.error_code, None, || format!("the group {id:?}"))?;
        let members = group.members.into_iter().map(|it| {
            let partitions = it.assignment.topic_partitions.iter().flat_map(|topic| {
                topic
                    .partitions
                    .iter()
                    .map(|&index| TopicPartition { topic: topic.topic_name.as_str().into(), index })
            });
            Member {
                id: it.member_id.to_string(),
                client_id: it.client_id.to_string(),
                host: it.client_host.trim_start_matches('/').to_owned(),
                partitions: partitions.collect(),
            }
        });
        Ok(Group { state: group.group_state.to_string(), members: members.collect() })
    }

    /// For each partition on which the group has committed.
    pub async fn lag(
        &self,
        id: &str,
        group: &Group,
    ) -> Result<BTreeMap<TopicPartition, PartitionLag>, Error> {
        let committed = patiently(|| self.committed_offsets(id, false)).await?;
        let partitions = Vec::from_iter(committed.keys().cloned());
        let metadata = &self.metadata_for(partitions.iter()).await?;
        let list = |place| {
            self.list_offsets(metadata, &partitions, place, IsolationLevel::ReadUncommitted)
        };
        let (starts, ends) = tokio::join!(list(OffsetSpec::Earliest), list(OffsetSpec::Latest));
        let all = committed.into_iter().zip(starts.into_values().zip(ends.into_values()));
        let standings =
            stream::iter(all).map(|((partition, committed), (start, end))| async move {
                let mut lag = start.and_then(|log_start| {
                    let (still_for, has_members) =
                        (committed.unchanged_for, !group.members.is_empty());
                    Ok(Lag {
                        committed_offset: committed.offset,
                        log_start_offset: log_start,
                        high_watermark: end?,
                        age: None,
                        unchanged_for: still_for,
                        has_members,
                    })
                });
                let mut is_age_known = lag.is_ok();
                if let Some(lag) = lag.as_mut().ok().filter(|it| it.records() > 0) {
                    let unread = lag.committed_offset.max(lag.log_start_offset)..lag.high_watermark;
                    let first = first_timestamp(self, metadata, &partition, unread).await;
                    is_age_known = first.is_ok();
                    let age_ms =
                        first.ok().flatten().map(|it| crate::now().0.saturating_sub(it.0).max(0));
                    lag.age = age_ms.map(|ms| Duration::from_millis(ms as u64));
                }
                (partition, PartitionLag { committed_offset: committed.offset, lag, is_age_known })
            });
        Ok(standings.buffer_unordered(MAX_READS_TOGETHER).collect().await)
    }

    /// Where the group stands on each partition of `topics`, or else on each that it has committed
    /// on, and where `place` is.
    pub async fn plan_reset(
        &self,
        id: &str,
        topics: &[String],
        place: OffsetSpec,
    ) -> Result<BTreeMap<TopicPartition, (Option<Offset>, Offset)>, Error> {
        let committed = patiently(|| self.committed_offsets(id, false)).await?;
        let mut partitions =
            Vec::from_iter(committed.keys().filter(|_| topics.is_empty()).cloned());
        let metadata = self.metadata(Some(topics), false).await?;
        for topic in topics {
            partitions.extend(metadata.partitions(topic)?);
        }
        partitions.sort();
        partitions.dedup();
        let targets =
            patiently(|| self.all_offsets(&partitions, place, IsolationLevel::ReadCommitted))
                .await?;
        let planned = targets.into_iter().map(|(it, target)| {
            let present = committed.get(&it).map(|it| it.offset);
            (it, (present, target))
        });
        Ok(planned.collect())
    }

    /// The group must have no members.
    pub async fn alter_group_offsets(
        &self,
        id: &str,
        offsets: &BTreeMap<TopicPartition, Offset>,
    ) -> Result<(), Error> {
        patiently(|| async { self.commit(&self.coordinator(id).await?, id, None, offsets).await })
            .await
    }

    pub async fn delete_group(&self, id: &str) -> Result<(), Error> {
        let request = DeleteGroupsRequest::default().with_groups_names(vec![group_id(id)]);
        let answer = self.call(&patiently(|| self.coordinator(id)).await?, &request).await?;
        answer
            .results
            .iter()
            .try_for_each(|it| check(it.error_code, None, || format!("the group {id:?}")))
    }
}
