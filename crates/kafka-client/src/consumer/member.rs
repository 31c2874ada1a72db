//! Being in a group, by the classic protocol, which every broker and client has.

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
use crate::client::patiently;
use crate::error::check;
use crate::offsets::{Offsets, group_id};
use crate::{Client, Error, TopicPartition};

const SESSION_MS: i32 = 30_000;
const REBALANCE_MS: i32 = 60_000;
/// Another member may have a longer one, and the group waits for the longest.
const JOIN_TIMEOUT: Duration = Duration::from_secs(330);
const BEAT_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Debug)]
pub(super) struct Member {
    client: Client,
    pub(super) group: String,
    id: String,
    generation: i32,
    /// The offsets after what the consumer has dealt with, and is yet to commit.
    pub(super) uncommitted: Arc<Mutex<Offsets>>,
    /// Commits take turns, or an earlier one could land later.
    committing: Arc<tokio::sync::Mutex<()>>,
}

impl Member {
    pub(super) fn new(client: Client, group: String) -> Member {
        Member {
            client,
            group,
            id: String::new(),
            generation: -1,
            uncommitted: Arc::default(),
            committing: Arc::default(),
        }
    }

    /// `None` if the group asks for another try.
    pub(super) async fn join(
        &mut self,
        topics: &[String],
    ) -> Result<Option<Vec<TopicPartition>>, Error> {
        match self.try_join(topics).await {
            Err(error) if is_out_of_step(&error) => {
                if error.code() == Some(Code::UnknownMemberId) {
                    self.id.clear();
                }
                Ok(None)
            }
            joined => joined.map(Some),
        }
    }

    async fn try_join(&mut self, topics: &[String]) -> Result<Vec<TopicPartition>, Error> {
        let coordinator = self.client.coordinator(&self.group).await?;
        let protocol = JoinGroupRequestProtocol::default()
            .with_name(ASSIGNOR.into())
            .with_metadata(assignment::write_subscription(topics));
        let request = JoinGroupRequest::default()
            .with_group_id(group_id(&self.group))
            .with_member_id(self.id.clone().into())
            .with_session_timeout_ms(SESSION_MS)
            .with_rebalance_timeout_ms(REBALANCE_MS)
            .with_protocol_type("consumer".into())
            .with_protocols(vec![protocol]);
        let joined = self.client.call_within(JOIN_TIMEOUT, &coordinator, &request).await?;
        if [0, Code::MemberIdRequired.code()].contains(&joined.error_code) {
            self.id = joined.member_id.to_string();
        }
        self.check(joined.error_code)?;
        self.generation = joined.generation_id;
        let request = SyncGroupRequest::default()
            .with_group_id(group_id(&self.group))
            .with_member_id(self.id.clone().into())
            .with_generation_id(self.generation)
            .with_assignments(self.share_out(&joined.members).await?);
        let synced = self.client.call_within(JOIN_TIMEOUT, &coordinator, &request).await?;
        self.check(synced.error_code)?;
        Ok(assignment::read_assignment(&synced.assignment).unwrap_or_default())
    }

    /// Only the leader is told of the members.
    async fn share_out(
        &self,
        members: &[JoinGroupResponseMember],
    ) -> Result<Vec<SyncGroupRequestAssignment>, Error> {
        let subscribed = |it: &JoinGroupResponseMember| {
            (
                it.member_id.to_string(),
                assignment::read_subscription(&it.metadata).unwrap_or_default(),
            )
        };
        let members: BTreeMap<_, _> = members.iter().map(subscribed).collect();
        let topics = Vec::from_iter(BTreeSet::from_iter(members.values().flatten().cloned()));
        let shares =
            assignment::assign(&members, &self.client.metadata(Some(&topics), false).await?);
        let shares = shares.into_iter().map(|(id, partitions)| {
            SyncGroupRequestAssignment::default()
                .with_member_id(id.into())
                .with_assignment(assignment::write_assignment(&partitions))
        });
        Ok(shares.collect())
    }

    /// Sends heartbeats and commits, however slow the consumer, until it has to join again.
    pub(super) async fn keep_up(self) -> Result<(), Error> {
        let mut coordinator = None;
        loop {
            sleep(BEAT_INTERVAL).await;
            match self.beat(&mut coordinator).await {
                Ok(()) => {}
                Err(error) if is_out_of_step(&error) => return Ok(()),
                Err(error) if error.is_retriable() => coordinator = None,
                Err(error) => return Err(error),
            }
        }
    }

    async fn beat(&self, coordinator: &mut Option<String>) -> Result<(), Error> {
        let coordinator = match coordinator {
            Some(known) => known,
            None => coordinator.insert(self.client.coordinator(&self.group).await?),
        };
        let request = HeartbeatRequest::default()
            .with_group_id(group_id(&self.group))
            .with_member_id(self.id.clone().into())
            .with_generation_id(self.generation);
        self.check(self.client.call(coordinator, &request).await?.error_code)?;
        self.commit_to(coordinator).await
    }

    /// Before it gives its partitions up. What cannot be committed, the next owner reads again.
    pub(super) async fn commit(&self) -> Result<(), Error> {
        if self.uncommitted.lock().is_empty() {
            return Ok(());
        }
        let committed = patiently(|| async {
            self.commit_to(&self.client.coordinator(&self.group).await?).await
        })
        .await;
        self.uncommitted.lock().clear();
        committed
    }

    async fn commit_to(&self, coordinator: &str) -> Result<(), Error> {
        let _turn = self.committing.lock().await;
        let offsets = self.uncommitted.lock().clone();
        if !offsets.is_empty() {
            self.client
                .commit(coordinator, &self.group, Some((&self.id, self.generation)), &offsets)
                .await?;
            self.uncommitted.lock().retain(|it, offset| offsets.get(it) != Some(offset));
        }
        Ok(())
    }

    /// Failing that, its session runs out.
    pub(super) async fn leave(&self) {
        let request = LeaveGroupRequest::default()
            .with_group_id(group_id(&self.group))
            .with_member_id(self.id.clone().into());
        if let Ok(coordinator) = self.client.coordinator(&self.group).await {
            _ = self.client.call_within(BEAT_INTERVAL * 3, &coordinator, &request).await;
        }
    }

    fn check(&self, code: i16) -> Result<(), Error> {
        check(code, None, || format!("the group {:?}", self.group))
    }
}

fn is_out_of_step(error: &Error) -> bool {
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
