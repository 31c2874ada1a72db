//! A member of a consumer group, which commits offsets and fetches them again.

use std::collections::BTreeSet;

use kafka_protocol::messages::consumer_group_heartbeat_request::TopicPartitions;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::{
    ConsumerGroupHeartbeatRequest, GroupId, OffsetCommitRequest, OffsetCommitResponse,
    OffsetFetchRequest, OffsetFetchResponse,
};
use kafka_protocol::protocol::StrBytes;

use super::client::{Client, Failure, Target, topic_name};
use crate::environment::executor::sleep;
use crate::history::{Check, Place};
use crate::random;
use crate::topics::{LEDGERS, OFFSETS};

const GROUP: &str = "group";
const GROUP_COORDINATOR: Target = Target::Leader(OFFSETS);
const REBALANCE_TIMEOUT_MS: i32 = 5000;
/// Clients commit counters instead of positions. They count from here, so that no truncation rewinds one.
pub(super) const FIRST_OFFSET: i64 = -(1 << 32);
const NO_OFFSET: i64 = -1;

#[derive(Default)]
struct Membership {
    epoch: i32,
    owned: Vec<TopicPartitions>,
}

impl Client {
    pub(super) async fn stay_in_group(self) {
        self.history().count_success(self.number);
        let mut membership = Membership::default();
        let mut acknowledged = None;
        // A commit whose outcome is unknown may take effect at any time.
        let mut in_doubt = BTreeSet::new();
        for counter in 0.. {
            self.heartbeat(&mut membership).await;
            let owned = membership.owned.iter().flat_map(|topic| topic.partitions.iter().copied());
            self.history().assignments.insert(self.number, owned.collect());
            if membership.epoch > 0 && random::percent(50) {
                match self.commit_offset(membership.epoch, counter).await {
                    Ok(()) => {
                        acknowledged = Some(counter);
                        self.history().count_success(self.number);
                    }
                    Err(Failure::Retriable) => _ = in_doubt.insert(Some(counter)),
                    Err(Failure::Rejected(_)) => {}
                }
            } else if let Ok(fetched) = self.fetch_offset(GROUP).await
                && fetched != acknowledged
                && !in_doubt.contains(&fetched)
            {
                let detail = format!("{acknowledged:?} was committed, and {fetched:?} is fetched");
                self.history().report(Check::GroupOffsetLost, Place::Partition(OFFSETS), detail);
            }
            sleep(random::millis(200..1500)).await;
        }
    }

    /// Returns the client's counter once no transaction has a pending commit of it (KIP-447).
    pub(crate) async fn fetch_offset(&self, group: &'static str) -> Result<Option<i64>, Failure> {
        let topic = OffsetFetchRequestTopic::default()
            .with_name(topic_name(LEDGERS[0].topic))
            .with_partition_indexes(vec![self.committed_partition()]);
        let request = OffsetFetchRequest::default()
            .with_group_id(group_id(group))
            .with_require_stable(true)
            .with_topics(Some(vec![topic]));
        let code = |response: &OffsetFetchResponse| match response.error_code {
            0 => response.topics[0].partitions[0].error_code,
            code => code,
        };
        let response = self.call(GROUP_COORDINATOR, 7, &request, code).await?;
        let offset = response.topics[0].partitions[0].committed_offset;
        Ok((offset != NO_OFFSET).then_some(offset - FIRST_OFFSET))
    }

    /// The clients of one group commit their counters for different partitions.
    pub(super) fn committed_partition(&self) -> i32 {
        i32::from(self.number % 2)
    }

    async fn heartbeat(&self, membership: &mut Membership) {
        let request = ConsumerGroupHeartbeatRequest::default()
            .with_group_id(group_id(GROUP))
            .with_member_id(self.number.to_string().into())
            .with_member_epoch(membership.epoch)
            .with_rebalance_timeout_ms(REBALANCE_TIMEOUT_MS)
            .with_subscribed_topic_names(Some(vec![topic_name(LEDGERS[0].topic)]))
            .with_topic_partitions(Some(membership.owned.clone()));
        match self.call(GROUP_COORDINATOR, 1, &request, |response| response.error_code).await {
            Ok(response) => {
                membership.epoch = response.member_epoch;
                let Some(assignment) = response.assignment else { return };
                let assigned = assignment.topic_partitions.into_iter().map(|topic| {
                    TopicPartitions::default()
                        .with_topic_id(topic.topic_id)
                        .with_partitions(topic.partitions)
                });
                membership.owned = assigned.collect();
            }
            Err(Failure::Rejected(_)) => *membership = Membership::default(),
            Err(Failure::Retriable) => {}
        }
    }

    async fn commit_offset(&self, member_epoch: i32, counter: i64) -> Result<(), Failure> {
        let partition = OffsetCommitRequestPartition::default()
            .with_partition_index(self.committed_partition())
            .with_committed_offset(FIRST_OFFSET + counter);
        let topic = OffsetCommitRequestTopic::default()
            .with_name(topic_name(LEDGERS[0].topic))
            .with_partitions(vec![partition]);
        let request = OffsetCommitRequest::default()
            .with_group_id(group_id(GROUP))
            .with_member_id(self.number.to_string().into())
            .with_generation_id_or_member_epoch(member_epoch)
            .with_topics(vec![topic]);
        let code = |response: &OffsetCommitResponse| response.topics[0].partitions[0].error_code;
        self.call(GROUP_COORDINATOR, 9, &request, code).await.map(drop)
    }
}

pub(super) fn group_id(name: &'static str) -> GroupId {
    GroupId(StrBytes::from_static_str(name))
}
