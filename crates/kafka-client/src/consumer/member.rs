//! Membership of a consumer group. It uses the classic protocol, which every broker and client
//! supports.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::join_group_response::JoinGroupResponseMember;
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::{
    HeartbeatRequest, JoinGroupRequest, LeaveGroupRequest, SyncGroupRequest,
};
use parking_lot::Mutex;
use tokio::time::sleep;

use super::assignment::{self, ASSIGNOR};
use crate::error::check_code;
use crate::offsets::{Offsets, group_id};
use crate::{Client, Error, TopicPartition};

const SESSION_TIMEOUT_MS: i32 = 30_000;
const REBALANCE_TIMEOUT_MS: i32 = 60_000;
/// This is far above our rebalance timeout, because the group waits for the longest rebalance
/// timeout of any member.
const JOIN_TIMEOUT: Duration = Duration::from_secs(330);
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Debug)]
pub(super) struct Member {
    client: Client,
    pub(super) group: String,
    id: String,
    generation: i32,
    /// The offsets that follow the processed records, where they have not been committed yet.
    pub(super) uncommitted: Arc<Mutex<Offsets>>,
    /// Allows one commit at a time. Otherwise an earlier commit could overwrite a later one.
    commit_lock: Arc<tokio::sync::Mutex<()>>,
}

impl Member {
    pub(super) fn new(client: Client, group: String) -> Member {
        Member {
            client,
            group,
            id: String::new(),
            generation: -1,
            uncommitted: Arc::default(),
            commit_lock: Arc::default(),
        }
    }

    /// Joins the group and returns this member's assignment, or `None` if it must join again.
    pub(super) async fn join(
        &mut self,
        topics: &[String],
    ) -> Result<Option<Vec<TopicPartition>>, Error> {
        match self.try_join(topics).await {
            Err(error) if requires_rejoin(&error) => {
                if error.code() == Some(Code::UnknownMemberId) {
                    self.id.clear();
                }
                Ok(None)
            }
            joined => joined.map(Some),
        }
    }

    async fn try_join(&mut self, topics: &[String]) -> Result<Vec<TopicPartition>, Error> {
        let coordinator = self.client.find_coordinator(&self.group).await?;
        let protocol = JoinGroupRequestProtocol::default()
            .with_name(ASSIGNOR.into())
            .with_metadata(assignment::encode_subscription(topics));
        let request = JoinGroupRequest::default()
            .with_group_id(group_id(&self.group))
            .with_member_id(self.id.clone().into())
            .with_session_timeout_ms(SESSION_TIMEOUT_MS)
            .with_rebalance_timeout_ms(REBALANCE_TIMEOUT_MS)
            .with_protocol_type("consumer".into())
            .with_protocols(vec![protocol]);
        let joined = self.client.call_with_timeout(JOIN_TIMEOUT, &coordinator, &request).await?;
        if [0, Code::MemberIdRequired.code()].contains(&joined.error_code) {
            self.id = joined.member_id.to_string();
        }
        self.check_code(joined.error_code)?;
        self.generation = joined.generation_id;
        let request = SyncGroupRequest::default()
            .with_group_id(group_id(&self.group))
            .with_member_id(self.id.clone().into())
            .with_generation_id(self.generation)
            .with_assignments(self.assign_partitions(&joined.members).await?);
        let synced = self.client.call_with_timeout(JOIN_TIMEOUT, &coordinator, &request).await?;
        self.check_code(synced.error_code)?;
        Ok(assignment::decode_assignment(&synced.assignment).unwrap_or_default())
    }

    /// Computes the group's assignments. `members` is empty unless this member is the group's
    /// leader.
    async fn assign_partitions(
        &self,
        members: &[JoinGroupResponseMember],
    ) -> Result<Vec<SyncGroupRequestAssignment>, Error> {
        let mut subscriptions = BTreeMap::new();
        for member in members {
            let topics = assignment::decode_subscription(&member.metadata).unwrap_or_default();
            subscriptions.insert(member.member_id.to_string(), topics);
        }
        let topics = Vec::from_iter(BTreeSet::from_iter(subscriptions.values().flatten().cloned()));
        let metadata = self.client.metadata(Some(&topics), false).await?;
        let assignments = assignment::assign(&subscriptions, &metadata);
        let assignments = assignments.into_iter().map(|(id, partitions)| {
            SyncGroupRequestAssignment::default()
                .with_member_id(id.into())
                .with_assignment(assignment::encode_assignment(&partitions))
        });
        Ok(assignments.collect())
    }

    /// Sends heartbeats and commits offsets, however slow the consumer is, until the member must
    /// rejoin.
    pub(super) async fn run_heartbeats(self) -> Result<(), Error> {
        let mut coordinator = None;
        loop {
            sleep(HEARTBEAT_INTERVAL).await;
            match self.heartbeat(&mut coordinator).await {
                Ok(()) => {}
                Err(error) if requires_rejoin(&error) => return Ok(()),
                Err(error) if error.is_retriable() => coordinator = None,
                Err(error) => return Err(error),
            }
        }
    }

    async fn heartbeat(&self, coordinator: &mut Option<String>) -> Result<(), Error> {
        let coordinator = match coordinator {
            Some(known) => known,
            None => coordinator.insert(self.client.find_coordinator(&self.group).await?),
        };
        let request = HeartbeatRequest::default()
            .with_group_id(group_id(&self.group))
            .with_member_id(self.id.clone().into())
            .with_generation_id(self.generation);
        self.check_code(self.client.call(coordinator, &request).await?.error_code)?;
        self.commit_to(coordinator).await
    }

    /// Commits before the member gives up its partitions. If that fails, the next owner reads the
    /// records again.
    pub(super) async fn commit(&self) -> Result<(), Error> {
        if self.uncommitted.lock().is_empty() {
            return Ok(());
        }
        let commit = || async {
            let coordinator = self.client.find_coordinator(&self.group).await?;
            self.commit_to(&coordinator).await
        };
        let committed = self.client.retry(commit).await;
        self.uncommitted.lock().clear();
        committed
    }

    async fn commit_to(&self, coordinator: &str) -> Result<(), Error> {
        let _guard = self.commit_lock.lock().await;
        let offsets = self.uncommitted.lock().clone();
        if offsets.is_empty() {
            return Ok(());
        }
        let member = (self.id.as_str(), self.generation);
        self.client.commit_offsets(coordinator, &self.group, Some(member), &offsets).await?;
        self.uncommitted.lock().retain(|partition, offset| offsets.get(partition) != Some(offset));
        Ok(())
    }

    /// Leaves the group. If the request fails, the member's session expires instead.
    pub(super) async fn leave(&self) {
        let request = LeaveGroupRequest::default()
            .with_group_id(group_id(&self.group))
            .with_member_id(self.id.clone().into());
        if let Ok(coordinator) = self.client.find_coordinator(&self.group).await {
            _ = self.client.call_with_timeout(HEARTBEAT_INTERVAL * 3, &coordinator, &request).await;
        }
    }

    fn check_code(&self, code: i16) -> Result<(), Error> {
        check_code(code, None, || format!("the group {:?}", self.group))
    }
}

fn requires_rejoin(error: &Error) -> bool {
    matches!(
        error.code(),
        Some(
            Code::RebalanceInProgress
                | Code::IllegalGeneration
                | Code::UnknownMemberId
                | Code::MemberIdRequired
        )
    )
}
