//! One group: its offsets, and its members under either protocol.

use std::collections::BTreeSet;

use millrace_ids::{Moment, Timestamp};
use millrace_metadata::ClusterState;

use crate::classic::{Classic, Phase};
use crate::consumer::Consumer;
use crate::embedded::CONSUMER;
use crate::offsets::Offsets;
use crate::record::Key;
use crate::step::Step;
use crate::{
    CommitKind, ConsumerHeartbeatRequest, ConsumerHeartbeatResponse, DelayedResponse, GroupError,
    GroupListing, JoinRequest, MemberIdentity, NamedPartition, OffsetAndMetadata, size,
};

#[derive(Debug)]
pub(crate) struct Group<W> {
    pub(crate) members: Members<W>,
    pub(crate) offsets: Offsets,
    /// Its place among the shard's timers.
    pub(crate) timer: Option<Moment>,
    /// The memory that the members take.
    members_bytes: usize,
    /// The most that they have taken. It stays reserved until the group is found empty, so that
    /// members can be replaced while the budget is used up.
    reserved_bytes: usize,
}

#[derive(Debug)]
pub(crate) enum Members<W> {
    Classic(Classic<W>),
    Consumer(Consumer),
}

impl<W> Group<W> {
    pub(crate) fn new(members: Members<W>) -> Group<W> {
        Group {
            members,
            offsets: Offsets::default(),
            timer: None,
            members_bytes: 0,
            reserved_bytes: 0,
        }
    }

    /// What the group counts against the budget.
    pub(crate) fn size_bytes(&self, id: &str) -> usize {
        size::group(id) + self.reserved_bytes + self.offsets.size_bytes()
    }

    /// What the group has reserved for members, and does not use.
    pub(crate) fn spare_bytes(&self) -> usize {
        self.reserved_bytes - self.members_bytes
    }

    pub(crate) fn is_empty(&self) -> bool {
        match &self.members {
            Members::Classic(classic) => classic.phase == Phase::Empty,
            Members::Consumer(consumer) => consumer.is_empty(),
        }
    }

    pub(crate) fn listed(&self, id: &str) -> GroupListing {
        let (protocol_type, state, kind) = match &self.members {
            Members::Classic(it) => (&*it.protocol_type, it.state(), "classic"),
            Members::Consumer(it) => (CONSUMER, it.state(), "consumer"),
        };
        GroupListing {
            id: id.to_owned(),
            protocol_type: protocol_type.to_owned(),
            state,
            group_type: kind,
        }
    }

    pub(crate) fn join(&mut self, step: &mut Step<'_, W>, join: JoinRequest, waiter: W) {
        step.has_changed_members = true;
        match &mut self.members {
            Members::Classic(classic) => classic.join(step, join, waiter),
            Members::Consumer(consumer) if !consumer.is_empty() => {
                let is_new = join.member_id.is_empty();
                let id = if is_new { join.nonce.clone() } else { join.member_id.clone() };
                let joined = consumer.join(step, &id, join);
                let is_told = matches!(joined, Ok(_) | Err(GroupError::MemberIdRequired));
                step.answer(
                    waiter,
                    DelayedResponse::Join(if is_told { id } else { String::new() }, joined),
                );
            }
            Members::Consumer(_) if !join.member_id.is_empty() => {
                step.refuse_join(waiter, &join.member_id, GroupError::UnknownMemberId);
            }
            Members::Consumer(consumer) => {
                consumer.erase(step);
                let mut classic = Classic::new(step.latest);
                classic.store(step);
                classic.join(step, join, waiter);
                self.members = Members::Classic(classic);
            }
        }
    }

    pub(crate) fn consumer_heartbeat(
        &mut self,
        step: &mut Step<'_, W>,
        beat: ConsumerHeartbeatRequest,
    ) -> Result<ConsumerHeartbeatResponse, GroupError> {
        if let Members::Classic(classic) = &mut self.members
            && beat.is_joining()
        {
            self.members = Members::Consumer(Consumer::upgrade(step, classic)?);
        }
        match &mut self.members {
            Members::Classic(_) => Err(GroupError::IS_CLASSIC),
            Members::Consumer(consumer) => consumer.heartbeat(step, beat),
        }
    }

    /// Returns an outcome for each offset, unless the commit is rejected as a whole.
    pub(crate) fn commit(
        &mut self,
        step: &mut Step<'_, W>,
        from: MemberIdentity<'_>,
        how: CommitKind,
        mut offsets: Vec<(NamedPartition, OffsetAndMetadata)>,
    ) -> Result<Vec<Result<(), GroupError>>, GroupError> {
        match how {
            CommitKind::Plain { can_state_epoch } => {
                self.check_commit(step.now, from, can_state_epoch, &offsets)?
            }
            CommitKind::InTransaction(..) => self.check_transactional_commit(from, &offsets)?,
        }
        let is_stale = from.epoch >= 0 && self.rewind_stale(&mut offsets, step.state);
        if is_stale {
            self.remove_stale_members(step);
        }
        if let CommitKind::InTransaction(id, epoch) = how {
            // With a rewound offset, the transaction's output would be committed and then repeated.
            if is_stale {
                return Err(GroupError::UnknownMemberId);
            }
            step.effect.producer = Some((id, epoch));
        }
        // What is reserved for members is not for offsets.
        step.free_bytes = step.headroom.free_bytes;
        let commit = |(partition, committed): (NamedPartition, OffsetAndMetadata)| {
            // Kafka counts characters, whatever the setting is called.
            if committed.metadata.encode_utf16().count() > step.settings.offset_metadata_max_bytes {
                return Err(GroupError::MetadataTooLarge);
            }
            let producer = step.effect.producer.map(|(id, _)| id);
            step.reserve(self.offsets.growth_bytes(&partition, &committed, producer))?;
            self.offsets.commit(step, partition, committed);
            Ok(())
        };
        Ok(offsets.into_iter().map(commit).collect())
    }

    fn check_commit(
        &mut self,
        now: Moment,
        from: MemberIdentity<'_>,
        can_state_epoch: bool,
        offsets: &[(NamedPartition, OffsetAndMetadata)],
    ) -> Result<(), GroupError> {
        match &mut self.members {
            Members::Classic(classic) => classic.check_commit(now, from),
            Members::Consumer(consumer) if from.epoch < 0 && consumer.is_empty() => Ok(()),
            Members::Consumer(consumer) => consumer.check_commit(from, can_state_epoch, offsets),
        }
    }

    /// KIP-447. A producer that names no member is fenced by its transactional id alone.
    fn check_transactional_commit(
        &self,
        from: MemberIdentity<'_>,
        offsets: &[(NamedPartition, OffsetAndMetadata)],
    ) -> Result<(), GroupError> {
        let is_anonymous = from.member_id.is_empty() && from.instance_id.is_none();
        match &self.members {
            _ if from.epoch < 0 && (is_anonymous || self.is_empty()) => Ok(()),
            Members::Classic(classic) => classic.check_sender(from),
            Members::Consumer(consumer) => match consumer.check_commit(from, true, offsets) {
                Err(GroupError::StaleMemberEpoch) => Err(GroupError::IllegalGeneration),
                checked => checked,
            },
        }
    }

    pub(crate) fn delete_offsets(
        &mut self,
        step: &mut Step<'_, W>,
        asked: &[NamedPartition],
    ) -> Result<Vec<Result<(), GroupError>>, GroupError> {
        if matches!(&self.members, Members::Classic(it) if it.protocol_type != CONSUMER)
            && !self.is_empty()
        {
            return Err(GroupError::NotEmpty);
        }
        let subscribed = self.members.subscribed_topics(step.state);
        let delete = |partition: &NamedPartition| {
            if subscribed.as_ref().is_none_or(|topics| topics.contains(&*partition.0)) {
                return Err(GroupError::SubscribedToTopic);
            } else if self.offsets.remove(partition) {
                step.erase(Key::Offset(&partition.0, partition.1));
            }
            Ok(())
        };
        Ok(asked.iter().map(delete).collect())
    }

    /// Drops the offsets of deleted topics, and those that nobody has needed for long (KIP-211,
    /// KIP-496). Returns whether anything is left of the group.
    pub(crate) fn expire(&mut self, step: &mut Step<'_, W>) -> bool {
        let (state, now) = (step.state, step.earliest);
        let retention_ms = step.settings.offsets_retention.as_millis() as i64;
        let subscribed = self.members.subscribed_topics(state);
        let (idle_since, is_awaiting) = match &self.members {
            Members::Classic(it) => {
                ((it.phase == Phase::Empty).then_some(it.since), it.has_invited())
            }
            Members::Consumer(it) => (it.emptied_at, false),
        };
        self.offsets.delete_if(step, |partition, committed| {
            let last_needed =
                committed.commit_timestamp.max(idle_since.unwrap_or(committed.commit_timestamp));
            let expires = committed
                .expire_timestamp
                .unwrap_or(Timestamp(last_needed.0.saturating_add(retention_ms)));
            let is_unread =
                subscribed.as_ref().is_some_and(|topics| !topics.contains(&*partition.0));
            committed.is_orphaned(partition, state) || (is_unread && expires <= now)
        });
        if self.is_empty() {
            self.reserved_bytes = self.members_bytes;
        }
        !self.is_empty() || is_awaiting || !self.offsets.is_empty()
    }

    pub(crate) fn erase(self, step: &mut Step<'_, W>) {
        self.offsets.erase(step);
        match &self.members {
            Members::Classic(_) => step.erase(Key::Classic),
            Members::Consumer(consumer) => consumer.erase(step),
        }
    }

    pub(crate) fn handle_timer(&mut self, step: &mut Step<'_, W>) {
        step.has_changed_members = true;
        match &mut self.members {
            Members::Classic(classic) => classic.handle_timer(step),
            Members::Consumer(consumer) => consumer.handle_timer(step),
        }
    }

    /// Ends each step, and says when the group is next to be woken.
    pub(crate) fn settle(&mut self, step: &mut Step<'_, W>) -> Option<Moment> {
        if let Members::Consumer(consumer) = &self.members
            && consumer.has_only_classic_members()
        {
            self.members = Members::Classic(consumer.downgrade(step));
        }
        if step.has_changed_members {
            self.members_bytes = match &self.members {
                Members::Classic(classic) => classic.size_bytes(),
                Members::Consumer(consumer) => consumer.size_bytes(),
            };
            // Subscriptions vary a little from one rebalance to the next. A group that was just
            // loaded gets a margin for that too, but none can go on growing by it at the bound.
            let has_margin = step.headroom.admits_new || self.reserved_bytes == 0;
            let margin_bytes = if has_margin { self.members_bytes / 4 } else { 0 };
            self.reserved_bytes = self.reserved_bytes.max(self.members_bytes + margin_bytes);
        }
        match &self.members {
            Members::Classic(classic) => classic.next_deadline(),
            Members::Consumer(consumer) => consumer.next_deadline(),
        }
    }
}

impl<W> Members<W> {
    /// `None` if it cannot be known.
    fn subscribed_topics<'a>(&'a self, state: &'a ClusterState) -> Option<BTreeSet<&'a str>> {
        match self {
            Members::Classic(classic) => classic.subscribed_topics(),
            Members::Consumer(consumer) => Some(consumer.subscribed_topics(state)),
        }
    }
}
