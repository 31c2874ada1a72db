//! One group: its offsets, and its members under either the classic or the consumer protocol.

use std::collections::BTreeSet;

use millrace_ids::{Moment, Timestamp};
use millrace_metadata::ClusterState;

use crate::classic::{ClassicGroup, ClassicState};
use crate::consumer::ConsumerGroup;
use crate::consumer_protocol::CONSUMER_PROTOCOL_TYPE;
use crate::offsets::Offsets;
use crate::record::Key;
use crate::update::GroupUpdate;
use crate::{
    CommitKind, ConsumerHeartbeatRequest, ConsumerHeartbeatResponse, DelayedResponse, GroupError,
    GroupListing, JoinRequest, MemberIdentity, NamedPartition, OffsetAndMetadata, size,
};

#[derive(Debug)]
pub(crate) struct Group<W> {
    /// The members, and the state of their protocol.
    pub(crate) membership: Membership<W>,
    pub(crate) offsets: Offsets,
    /// The time at which a session or a rebalance of the group next times out.
    ///
    /// Invariant: the group coordinator's `timers` holds exactly this time for the group.
    pub(crate) timer: Option<Moment>,
    /// The estimated memory of the members.
    ///
    /// Invariant: between two updates, it equals the size of `membership`.
    members_bytes: usize,
    /// The most memory that the members have used, plus a margin. It stays reserved until an
    /// expiration check finds the group empty, so that members can be replaced while the budget is
    /// used up.
    ///
    /// Invariant: it is at least `members_bytes`.
    reserved_bytes: usize,
}

#[derive(Debug)]
pub(crate) enum Membership<W> {
    /// The group uses JoinGroup and SyncGroup, or has only ever committed offsets.
    Classic(ClassicGroup<W>),
    /// The group uses ConsumerGroupHeartbeat (KIP-848). Some of its members may still be classic.
    Consumer(ConsumerGroup),
}

/// The generation or the group epoch at one moment, with what is needed to compare it to a later
/// one.
#[derive(Clone, Copy, Debug)]
pub(crate) struct EpochSnapshot {
    epoch: i32,
    is_classic: bool,
    has_members: bool,
}

impl<W> Group<W> {
    pub(crate) fn new(membership: Membership<W>) -> Group<W> {
        Group {
            membership,
            offsets: Offsets::default(),
            timer: None,
            members_bytes: 0,
            reserved_bytes: 0,
        }
    }

    /// Returns the memory that the group counts against the budget.
    pub(crate) fn size_bytes(&self, id: &str) -> usize {
        size::group(id) + self.reserved_bytes + self.offsets.size_bytes()
    }

    /// Returns the memory that the group has reserved for members and does not use.
    pub(crate) fn spare_bytes(&self) -> usize {
        self.reserved_bytes - self.members_bytes
    }

    pub(crate) fn is_empty(&self) -> bool {
        match &self.membership {
            Membership::Classic(classic) => classic.state == ClassicState::Empty,
            Membership::Consumer(consumer) => consumer.is_empty(),
        }
    }

    pub(crate) fn listing(&self, id: &str) -> GroupListing {
        let (protocol_type, state, group_type) = match &self.membership {
            Membership::Classic(classic) => {
                (&*classic.protocol_type, classic.state_name(), "classic")
            }
            Membership::Consumer(consumer) => {
                (CONSUMER_PROTOCOL_TYPE, consumer.state_name(), "consumer")
            }
        };
        GroupListing {
            id: id.to_owned(),
            protocol_type: protocol_type.to_owned(),
            state,
            group_type,
        }
    }

    /// Handles JoinGroup. An empty consumer group is converted to a classic group.
    pub(crate) fn join(&mut self, update: &mut GroupUpdate<'_, W>, join: JoinRequest, waiter: W) {
        update.has_changed_members = true;
        match &mut self.membership {
            Membership::Classic(classic) => classic.join(update, join, waiter),
            Membership::Consumer(consumer) if !consumer.is_empty() => {
                let is_new = join.member_id.is_empty();
                let id = if is_new { join.nonce.clone() } else { join.member_id.clone() };
                let joined = consumer.join(update, &id, join);
                let returns_id = matches!(joined, Ok(_) | Err(GroupError::MemberIdRequired));
                let member_id = if returns_id { id } else { String::new() };
                update.respond(waiter, DelayedResponse::Join(member_id, joined));
            }
            Membership::Consumer(_) if !join.member_id.is_empty() => {
                update.reject_join(waiter, &join.member_id, GroupError::UnknownMemberId);
            }
            Membership::Consumer(consumer) => {
                consumer.write_tombstones(update);
                let mut classic = ClassicGroup::new(update.latest);
                classic.store(update);
                classic.join(update, join, waiter);
                self.membership = Membership::Classic(classic);
            }
        }
    }

    /// Handles ConsumerGroupHeartbeat. A classic group is upgraded when such a member joins.
    pub(crate) fn consumer_heartbeat(
        &mut self,
        update: &mut GroupUpdate<'_, W>,
        request: ConsumerHeartbeatRequest,
    ) -> Result<ConsumerHeartbeatResponse, GroupError> {
        if let Membership::Classic(classic) = &mut self.membership
            && request.is_joining()
        {
            self.membership = Membership::Consumer(ConsumerGroup::upgrade(update, classic)?);
        }
        match &mut self.membership {
            Membership::Classic(_) => Err(GroupError::IS_CLASSIC),
            Membership::Consumer(consumer) => consumer.heartbeat(update, request),
        }
    }

    /// Commits offsets. Returns a result for each offset, unless the whole commit is rejected.
    pub(crate) fn commit(
        &mut self,
        update: &mut GroupUpdate<'_, W>,
        from: MemberIdentity<'_>,
        kind: CommitKind,
        mut offsets: Vec<(NamedPartition, OffsetAndMetadata)>,
    ) -> Result<Vec<Result<(), GroupError>>, GroupError> {
        match kind {
            CommitKind::Plain { can_state_epoch } => {
                self.check_commit(update.now, from, can_state_epoch, &offsets)?
            }
            CommitKind::InTransaction(..) => self.check_transactional_commit(from, &offsets)?,
        }
        let is_stale = from.epoch >= 0 && self.rewind_stale(&mut offsets, update.state);
        if is_stale {
            self.remove_stale_members(update);
        }
        if let CommitKind::InTransaction(id, epoch) = kind {
            // If the offset were rewound, the transaction's output would be committed and then
            // produced again. The transaction must abort instead.
            if is_stale {
                return Err(GroupError::UnknownMemberId);
            }
            update.effect.producer = Some((id, epoch));
        }
        // Offsets may not use the memory that is reserved for members.
        update.free_bytes = update.headroom.free_bytes;
        let commit = |(partition, committed): (NamedPartition, OffsetAndMetadata)| {
            // Kafka counts UTF-16 code units, although the name of the setting says bytes.
            if committed.metadata.encode_utf16().count() > update.settings.offset_metadata_max_bytes
            {
                return Err(GroupError::MetadataTooLarge);
            }
            let growth_bytes =
                self.offsets.growth_bytes(&partition, &committed, update.producer_id());
            update.reserve(growth_bytes)?;
            self.offsets.commit(update, partition, committed);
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
        match &mut self.membership {
            Membership::Classic(classic) => classic.check_commit(now, from),
            Membership::Consumer(consumer) if from.epoch < 0 && consumer.is_empty() => Ok(()),
            Membership::Consumer(consumer) => consumer.check_commit(from, can_state_epoch, offsets),
        }
    }

    /// Fences a transactional commit by its member (KIP-447). A producer that names no member is
    /// fenced only by its transactional id.
    fn check_transactional_commit(
        &self,
        from: MemberIdentity<'_>,
        offsets: &[(NamedPartition, OffsetAndMetadata)],
    ) -> Result<(), GroupError> {
        let is_anonymous = from.member_id.is_empty() && from.instance_id.is_none();
        if from.epoch < 0 && (is_anonymous || self.is_empty()) {
            return Ok(());
        }
        match &self.membership {
            Membership::Classic(classic) => classic.check_sender(from),
            Membership::Consumer(consumer) => match consumer.check_commit(from, true, offsets) {
                Err(GroupError::StaleMemberEpoch) => Err(GroupError::IllegalGeneration),
                checked => checked,
            },
        }
    }

    pub(crate) fn delete_offsets(
        &mut self,
        update: &mut GroupUpdate<'_, W>,
        requested: &[NamedPartition],
    ) -> Result<Vec<Result<(), GroupError>>, GroupError> {
        if let Membership::Classic(classic) = &self.membership
            && classic.protocol_type != CONSUMER_PROTOCOL_TYPE
            && !self.is_empty()
        {
            return Err(GroupError::NotEmpty);
        }
        let subscribed = self.membership.subscribed_topics(update.state);
        let delete = |partition: &NamedPartition| {
            if subscribed.as_ref().is_none_or(|topics| topics.contains(&*partition.0)) {
                return Err(GroupError::SubscribedToTopic);
            }
            if self.offsets.remove(partition) {
                update.write_tombstone(Key::Offset(&partition.0, partition.1));
            }
            Ok(())
        };
        Ok(requested.iter().map(delete).collect())
    }

    /// Deletes the offsets of deleted topics, and the offsets that no member has needed for the
    /// retention time (KIP-211, KIP-496). Returns whether the group must be kept.
    pub(crate) fn expire(&mut self, update: &mut GroupUpdate<'_, W>) -> bool {
        let state = update.state;
        let now = update.earliest;
        let retention_ms = update.settings.offsets_retention.as_millis() as i64;
        let subscribed = self.membership.subscribed_topics(state);
        let empty_since = self.membership.empty_since();
        self.offsets.delete_if(update, |partition, committed| {
            let committed_at = committed.commit_timestamp;
            let last_needed = committed_at.max(empty_since.unwrap_or(committed_at));
            let retention_end = Timestamp(last_needed.0.saturating_add(retention_ms));
            let expires = committed.expire_timestamp.unwrap_or(retention_end);
            let is_unsubscribed =
                subscribed.as_ref().is_some_and(|topics| !topics.contains(&*partition.0));
            committed.is_orphaned(partition, state) || (is_unsubscribed && expires <= now)
        });
        if self.is_empty() {
            self.reserved_bytes = self.members_bytes;
        }
        let has_pending_members = match &self.membership {
            Membership::Classic(classic) => classic.has_pending_members(),
            Membership::Consumer(_) => false,
        };
        !self.is_empty() || has_pending_members || !self.offsets.is_empty()
    }

    /// Writes a tombstone for each of the group's records.
    pub(crate) fn write_tombstones(self, update: &mut GroupUpdate<'_, W>) {
        self.offsets.write_tombstones(update);
        match &self.membership {
            Membership::Classic(_) => update.write_tombstone(Key::ClassicGroup),
            Membership::Consumer(consumer) => consumer.write_tombstones(update),
        }
    }

    pub(crate) fn handle_timer(&mut self, update: &mut GroupUpdate<'_, W>) {
        update.has_changed_members = true;
        match &mut self.membership {
            Membership::Classic(classic) => classic.handle_timer(update),
            Membership::Consumer(consumer) => consumer.handle_timer(update),
        }
    }

    /// Ends each update: downgrades a consumer group that has only classic members left, and brings
    /// `members_bytes`, `reserved_bytes` and `timer` up to date.
    pub(crate) fn finish_update(&mut self, update: &mut GroupUpdate<'_, W>) {
        if let Membership::Consumer(consumer) = &self.membership
            && consumer.has_only_classic_members()
        {
            self.membership = Membership::Classic(consumer.downgrade(update));
        }
        if update.has_changed_members {
            self.members_bytes = self.membership.size_bytes();
            // Subscriptions vary a little from one rebalance to the next, so a group reserves a
            // margin. A group that was just loaded always gets one. Otherwise the margin does not
            // grow while the budget is used up.
            let has_margin = update.headroom.admits_new || self.reserved_bytes == 0;
            let margin_bytes = if has_margin { self.members_bytes / 4 } else { 0 };
            self.reserved_bytes = self.reserved_bytes.max(self.members_bytes + margin_bytes);
        }
        assert!(self.reserved_bytes >= self.members_bytes, "the members exceed their reservation");
        self.timer = match &self.membership {
            Membership::Classic(classic) => classic.next_deadline(),
            Membership::Consumer(consumer) => consumer.next_deadline(),
        };
        self.check_invariants(update.has_changed_members);
    }

    /// Checks the invariants of the group, in debug builds. No request and no stored record can
    /// violate them. The costlier checks of a consumer group run only if its members have changed.
    fn check_invariants(&self, has_changed_members: bool) {
        if !cfg!(debug_assertions) {
            return;
        }
        debug_assert_eq!(
            self.members_bytes,
            self.membership.size_bytes(),
            "the members have changed, and their size was not measured again"
        );
        self.offsets.check_invariants();
        match &self.membership {
            Membership::Classic(classic) => classic.check_invariants(),
            Membership::Consumer(consumer) if has_changed_members => consumer.check_invariants(),
            Membership::Consumer(_) => {}
        }
    }
}

impl EpochSnapshot {
    /// Panics if the epoch has decreased since `previous`. Only a group without members starts
    /// again from 0, when it changes its protocol.
    pub(crate) fn assert_follows(self, previous: EpochSnapshot) {
        let may_restart = !previous.has_members && previous.is_classic != self.is_classic;
        assert!(
            may_restart || self.epoch >= previous.epoch,
            "a group went from {previous:?} to {self:?}"
        );
    }
}

impl<W> Membership<W> {
    pub(crate) fn epoch(&self) -> EpochSnapshot {
        match self {
            Membership::Classic(classic) => EpochSnapshot {
                epoch: classic.generation,
                is_classic: true,
                has_members: !classic.members.is_empty(),
            },
            Membership::Consumer(consumer) => EpochSnapshot {
                epoch: consumer.epoch,
                is_classic: false,
                has_members: !consumer.is_empty(),
            },
        }
    }

    fn size_bytes(&self) -> usize {
        match self {
            Membership::Classic(classic) => classic.size_bytes(),
            Membership::Consumer(consumer) => consumer.size_bytes(),
        }
    }

    /// Returns the time from which the group's offsets age, if the group has been empty.
    fn empty_since(&self) -> Option<Timestamp> {
        match self {
            Membership::Classic(classic) if classic.state == ClassicState::Empty => {
                Some(classic.state_timestamp)
            }
            Membership::Classic(_) => None,
            Membership::Consumer(consumer) => consumer.emptied_at,
        }
    }

    /// Returns the topics that any member subscribes to, or `None` if they cannot be known.
    fn subscribed_topics<'a>(&'a self, state: &'a ClusterState) -> Option<BTreeSet<&'a str>> {
        match self {
            Membership::Classic(classic) => classic.subscribed_topics(),
            Membership::Consumer(consumer) => Some(consumer.subscribed_topics(state)),
        }
    }
}
