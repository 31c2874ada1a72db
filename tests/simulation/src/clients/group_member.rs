//! A member of a consumer group, which commits offsets and fetches them again.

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
use millrace_ids::Offset;

use super::client::{Client, Failure, Target, topic_name};
use crate::environment::executor::{now, sleep};
use crate::history::{Check, Place};
use crate::random;
use crate::topics::{LEDGERS, OFFSETS};

pub(crate) const GROUP: &str = "group";
/// This group has no members, and its offsets are real positions.
const READERS: &str = "readers";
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
        loop {
            self.heartbeat(&mut membership).await;
            let owned = membership.owned.iter().flat_map(|topic| topic.partitions.iter().copied());
            self.history().assignments.insert(self.number, owned.collect());
            if membership.epoch > 0 && random::percent(50) {
                self.commit_counter(membership.epoch).await;
            } else if let Ok(fetched) = self.fetch_offset(GROUP).await {
                let mut history = self.history();
                let commits = history.offset_commits.entry(self.number).or_default();
                if !commits.allows(fetched, now()) {
                    let last = commits.acknowledged.last();
                    let detail = format!("{last:?} was committed, and {fetched:?} is fetched");
                    history.report(Check::GroupOffsetLost, Place::Partition(OFFSETS), detail);
                }
            }
            sleep(random::millis(200..1500)).await;
        }
    }

    async fn commit_counter(&self, member_epoch: i32) {
        let counter = i64::from(self.history().next_number(self.number));
        self.history().offset_commits.entry(self.number).or_default().in_doubt.insert(counter);
        let member_id = self.number.to_string();
        let outcome =
            self.commit_offset(GROUP, member_id, member_epoch, FIRST_OFFSET + counter).await;
        let mut history = self.history();
        let commits = history.offset_commits.entry(self.number).or_default();
        if outcome != Err(Failure::Retriable) {
            commits.in_doubt.remove(&counter);
        }
        if outcome.is_ok() {
            commits.acknowledged.push((now(), counter));
            history.count_success(self.number);
        }
    }

    /// Commits the end of a partition as soon as any client has seen it.
    pub(super) async fn keep_committing_position(self) {
        let partition = LEDGERS[self.committed_partition() as usize];
        while self.pause().await {
            let end = self.history().of(partition).committed_ends.last().copied();
            if let Some((_, end)) = end {
                _ = self.commit_offset(READERS, String::new(), -1, end.0).await;
            }
        }
    }

    pub(crate) async fn fetch_position(&self) -> Result<Option<Offset>, Failure> {
        let counter = self.fetch_offset(READERS).await?;
        Ok(counter.map(|counter| Offset(counter + FIRST_OFFSET)))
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

    async fn commit_offset(
        &self,
        group: &'static str,
        member_id: String,
        member_epoch: i32,
        offset: i64,
    ) -> Result<(), Failure> {
        let partition = OffsetCommitRequestPartition::default()
            .with_partition_index(self.committed_partition())
            .with_committed_offset(offset);
        let topic = OffsetCommitRequestTopic::default()
            .with_name(topic_name(LEDGERS[0].topic))
            .with_partitions(vec![partition]);
        let request = OffsetCommitRequest::default()
            .with_group_id(group_id(group))
            .with_member_id(member_id.into())
            .with_generation_id_or_member_epoch(member_epoch)
            .with_topics(vec![topic]);
        let code = |response: &OffsetCommitResponse| response.topics[0].partitions[0].error_code;
        self.call(GROUP_COORDINATOR, 9, &request, code).await.map(drop)
    }
}

pub(super) fn group_id(name: &'static str) -> GroupId {
    GroupId(StrBytes::from_static_str(name))
}
