//! The group coordinator of one partition of `__consumer_offsets`. It routes each input to its
//! group.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use millrace_ids::{Moment, Timestamp};
use millrace_metadata::settings::GroupSettings;
use millrace_metadata::{ClusterState, UncleanTruncations};

use crate::classic::ClassicGroup;
use crate::consumer::ConsumerGroup;
use crate::group::{Group, Membership};
use crate::update::GroupUpdate;
use crate::*;

/// The longest time between two checks for expired offsets, as in Kafka. An empty group without
/// offsets is kept for up to this long.
const EXPIRATION_CHECK_INTERVAL: Duration = Duration::from_secs(600);
/// The limit on the protocols that one member may offer.
const MAX_PROTOCOLS: usize = 64;
/// The limit on the groups of one partition.
const MAX_GROUPS: usize = 20_000;

/// The groups of one partition of `__consumer_offsets`. `W` is the caller's handle on a client that
/// waits for a response.
#[derive(Debug)]
pub struct GroupCoordinator<W> {
    /// The groups, by group id.
    ///
    /// Invariant: the generation or epoch of a group never decreases, unless the group changes its
    /// protocol while it has no members.
    groups: BTreeMap<String, Group<W>>,
    /// The next timeout of each group, the earliest first.
    ///
    /// Invariant: it holds exactly the `timer` of each group that has one.
    timers: BTreeSet<(Moment, String)>,
    /// The groups that may have pending offsets of each producer id.
    ///
    /// Invariant: every pending offset's group is listed under the offset's producer.
    transactions: BTreeMap<i64, BTreeSet<String>>,
    /// The time of the next check for expired offsets and groups.
    next_expiration_check: Moment,
    /// The truncations that have been applied to every group.
    truncations: Arc<UncleanTruncations>,
    /// The estimated memory of all groups.
    ///
    /// Invariant: it is the sum of the groups' sizes.
    size_bytes: usize,
    /// The effects that the caller has not polled yet, the oldest first.
    effects: VecDeque<Effect<W>>,
}

impl<W> GroupCoordinator<W> {
    pub(crate) fn new(
        groups: BTreeMap<String, Group<W>>,
        transactions: BTreeMap<i64, BTreeSet<String>>,
        context: GroupContext<'_>,
    ) -> GroupCoordinator<W> {
        let ids = Vec::from_iter(groups.keys().cloned());
        let next_expiration_check = next_expiration_check(&context);
        let size_bytes = groups.iter().map(|(id, group)| group.size_bytes(id)).sum();
        let mut coordinator = GroupCoordinator {
            groups,
            timers: BTreeSet::new(),
            transactions,
            next_expiration_check,
            truncations: Arc::default(),
            size_bytes,
            effects: VecDeque::new(),
        };
        // An update without any input measures the members and starts the group's timer.
        for id in &ids {
            coordinator.update_group(id, context, |_, update| update.has_changed_members = true);
        }
        coordinator.handle_cluster_state(context);
        coordinator.check_invariants();
        coordinator
    }

    /// Returns the estimated memory of all groups.
    pub fn size_bytes(&self) -> usize {
        self.size_bytes
    }

    /// Applies the truncations in the cluster state. Call it before any other input or read that
    /// comes with a newer state. It costs only a comparison unless a partition has been truncated.
    pub fn handle_cluster_state(&mut self, context: GroupContext<'_>) {
        let truncations = context.state.truncations();
        if Arc::ptr_eq(&self.truncations, truncations) {
            return;
        }
        let applied = std::mem::replace(&mut self.truncations, truncations.clone());
        if applied == *truncations {
            return;
        }
        for id in Vec::from_iter(self.groups.keys().cloned()) {
            self.update_group(&id, context, |group, update| {
                if let Some(group) = group {
                    group.apply_truncations(update);
                }
            });
        }
    }

    pub fn poll_effect(&mut self) -> Option<Effect<W>> {
        self.effects.pop_front()
    }

    /// Returns when to call [`GroupCoordinator::handle_timer`].
    pub fn next_timer(&self) -> Moment {
        match self.timers.first() {
            Some((deadline, _)) => self.next_expiration_check.min(*deadline),
            None => self.next_expiration_check,
        }
    }

    /// Handles the sessions and rebalances that have timed out, and deletes expired offsets and
    /// groups.
    pub fn handle_timer(&mut self, context: GroupContext<'_>) {
        let due = self.timers.iter().take_while(|(deadline, _)| *deadline <= context.now);
        for id in Vec::from_iter(due.map(|(_, id)| id.clone())) {
            self.update_group(&id, context, |group, update| {
                if let Some(group) = group {
                    group.handle_timer(update);
                }
            });
        }
        if self.next_expiration_check <= context.now {
            self.next_expiration_check = next_expiration_check(&context);
            for id in Vec::from_iter(self.groups.keys().cloned()) {
                self.update_group(&id, context, |group, update| {
                    if let Some(expired) = group.take_if(|group| !group.expire(update)) {
                        expired.write_tombstones(update);
                    }
                });
            }
        }
        self.check_invariants();
    }

    /// Handles JoinGroup. The request must have passed [`JoinRequest::check`].
    pub fn handle_join(
        &mut self,
        id: &str,
        join: JoinRequest,
        waiter: W,
        context: GroupContext<'_>,
    ) {
        let can_create = self.check_can_create(id, &context);
        self.update_group(id, context, |group, update| {
            if group.is_none() && !join.member_id.is_empty() {
                return update.reject_join(waiter, &join.member_id, GroupError::UnknownMemberId);
            }
            if let Err(error) = can_create {
                return update.reject_join(waiter, "", error);
            }
            let new_group = || {
                let classic = ClassicGroup::new(context.latest);
                classic.store(update);
                Group::new(Membership::Classic(classic))
            };
            group.get_or_insert_with(new_group).join(update, join, waiter);
        });
    }

    /// Handles SyncGroup.
    pub fn handle_sync(
        &mut self,
        id: &str,
        sync: SyncRequest<'_>,
        waiter: W,
        context: GroupContext<'_>,
    ) {
        self.update_group(id, context, |group, update| {
            match group.as_mut().map(|group| &mut group.membership) {
                Some(Membership::Classic(classic)) => classic.sync(update, sync, waiter),
                Some(Membership::Consumer(consumer)) => {
                    update.respond(waiter, DelayedResponse::Sync(consumer.sync(&context, &sync)))
                }
                None => {
                    update.respond(waiter, DelayedResponse::Sync(Err(GroupError::UnknownMemberId)))
                }
            }
        });
    }

    /// Handles the Heartbeat request of the classic protocol.
    pub fn handle_heartbeat(
        &mut self,
        id: &str,
        from: MemberIdentity<'_>,
        context: GroupContext<'_>,
    ) -> Result<(), GroupError> {
        self.update_group(id, context, |group, update| {
            match &mut group.as_mut().ok_or(GroupError::UnknownMemberId)?.membership {
                Membership::Classic(classic) => classic.heartbeat(context.now, from),
                Membership::Consumer(consumer) => consumer.classic_heartbeat(update, from),
            }
        })
    }

    /// Handles LeaveGroup, and returns a result for each member. The epochs in `leaving` are
    /// ignored.
    pub fn handle_leave(
        &mut self,
        id: &str,
        leaving: &[MemberIdentity<'_>],
        context: GroupContext<'_>,
    ) -> Vec<Result<(), GroupError>> {
        self.update_group(id, context, |group, update| {
            match group.as_mut().map(|group| &mut group.membership) {
                Some(Membership::Classic(classic)) => classic.leave(update, leaving),
                Some(Membership::Consumer(consumer)) => consumer.classic_leave(update, leaving),
                None => vec![Err(GroupError::UnknownMemberId); leaving.len()],
            }
        })
    }

    /// Handles ConsumerGroupHeartbeat. The request must have passed
    /// [`ConsumerHeartbeatRequest::check`].
    pub fn handle_consumer_heartbeat(
        &mut self,
        id: &str,
        request: ConsumerHeartbeatRequest,
        context: GroupContext<'_>,
    ) -> Result<ConsumerHeartbeatResponse, GroupError> {
        let can_create = self.check_can_create(id, &context);
        self.update_group(id, context, |group, update| {
            if request.is_joining() {
                can_create?;
                group.get_or_insert_with(|| {
                    Group::new(Membership::Consumer(ConsumerGroup::default()))
                });
            }
            group.as_mut().ok_or(GroupError::NO_GROUP)?.consumer_heartbeat(update, request)
        })
    }

    /// Handles OffsetCommit and TxnOffsetCommit. Returns a result for each offset, unless the whole
    /// commit is rejected. A sender that is not a member creates the group if it does not exist.
    pub fn handle_commit(
        &mut self,
        id: &str,
        from: MemberIdentity<'_>,
        kind: CommitKind,
        offsets: Vec<(NamedPartition, OffsetAndMetadata)>,
        context: GroupContext<'_>,
    ) -> Result<Vec<Result<(), GroupError>>, GroupError> {
        if id.len() > MAX_GROUP_ID_BYTES {
            return Err(GroupError::InvalidGroupId);
        }
        let sizes = offsets
            .iter()
            .map(|((topic, _), committed)| id.len() + topic.len() + committed.metadata.len());
        if sizes.sum::<usize>() > MAX_REQUEST_DATA_BYTES {
            return Err(GroupError::CommitTooLarge);
        }
        if from.epoch < 0 {
            self.check_can_create(id, &context)?;
        }
        let outcomes = self.update_group(id, context, |group, update| {
            if from.epoch < 0 {
                group.get_or_insert_with(|| {
                    Group::new(Membership::Classic(ClassicGroup::new(context.latest)))
                });
            }
            let error_if_missing = match kind {
                CommitKind::Plain { can_state_epoch: true } => GroupError::NO_GROUP,
                _ => GroupError::IllegalGeneration,
            };
            group.as_mut().ok_or(error_if_missing)?.commit(update, from, kind, offsets)
        })?;
        if let CommitKind::InTransaction(producer, _) = kind
            && outcomes.iter().any(Result::is_ok)
        {
            self.transactions.entry(producer).or_default().insert(id.to_owned());
        }
        Ok(outcomes)
    }

    /// Commits or aborts the producer's pending offsets, after the caller has appended its
    /// transaction marker.
    pub fn handle_marker(&mut self, producer: i64, is_commit: bool) {
        for id in self.transactions.remove(&producer).unwrap_or_default() {
            if let Some(group) = self.groups.get_mut(&id) {
                self.size_bytes -= group.offsets.size_bytes();
                group.offsets.end_transaction(producer, is_commit);
                self.size_bytes += group.offsets.size_bytes();
            }
        }
    }

    /// Returns the partitions whose offsets an open transaction may still change.
    pub fn unstable_partitions(&self, id: &str) -> BTreeSet<NamedPartition> {
        let Some(group) = self.groups.get(id) else { return BTreeSet::new() };
        group.offsets.unstable().cloned().collect()
    }

    /// Handles OffsetFetch. Returns the committed offsets of the requested partitions, or of all
    /// partitions if `requested` is `None`.
    pub fn offsets(
        &self,
        id: &str,
        from: Option<MemberIdentity<'_>>,
        requested: Option<&[NamedPartition]>,
        state: &ClusterState,
    ) -> Result<BTreeMap<NamedPartition, OffsetAndMetadata>, GroupError> {
        let Some(Group { membership, offsets, .. }) = self.groups.get(id) else {
            return Ok(BTreeMap::new());
        };
        if let (Membership::Consumer(consumer), Some(from)) = (membership, from) {
            consumer.check_sender(from, true)?;
        }
        let has_topic = |(partition, committed): &(&NamedPartition, &OffsetAndMetadata)| {
            state.topic_by_name(&partition.0).is_some() && !committed.is_orphaned(partition, state)
        };
        let to_owned = |(partition, committed): (&NamedPartition, &OffsetAndMetadata)| {
            (partition.clone(), committed.clone())
        };
        let Some(requested) = requested else {
            return Ok(offsets.stable().filter(has_topic).map(to_owned).collect());
        };
        let found =
            requested.iter().filter_map(|partition| Some((partition, offsets.get(partition)?)));
        Ok(found.filter(has_topic).map(to_owned).collect())
    }

    /// Returns the time since which a committed offset has had its current value. Committing the
    /// same value again does not change that time.
    pub fn offset_unchanged_since(
        &self,
        id: &str,
        partition: &NamedPartition,
    ) -> Option<Timestamp> {
        self.groups.get(id)?.offsets.unchanged_since(partition)
    }

    /// Returns each group that has committed offsets: its id, whether it has members, and the
    /// number of its offsets.
    pub fn groups_with_offsets(&self) -> impl Iterator<Item = (&str, bool, usize)> {
        let groups = self.groups.iter().filter(|(_, group)| group.offsets.stable().len() > 0);
        groups.map(|(id, group)| (id.as_str(), !group.is_empty(), group.offsets.stable().len()))
    }

    pub fn handle_delete_offsets(
        &mut self,
        id: &str,
        requested: &[NamedPartition],
        context: GroupContext<'_>,
    ) -> Result<Vec<Result<(), GroupError>>, GroupError> {
        self.update_group(id, context, |group, update| {
            group.as_mut().ok_or(GroupError::NO_GROUP)?.delete_offsets(update, requested)
        })
    }

    pub fn handle_delete_group(
        &mut self,
        id: &str,
        context: GroupContext<'_>,
    ) -> Result<(), GroupError> {
        self.update_group(id, context, |group, update| {
            group.as_ref().ok_or(GroupError::NO_GROUP)?;
            let deleted = group.take_if(|group| group.is_empty()).ok_or(GroupError::NotEmpty)?;
            deleted.write_tombstones(update);
            Ok(())
        })
    }

    pub fn list(&self) -> impl Iterator<Item = GroupListing> {
        self.groups.iter().map(|(id, group)| group.listing(id))
    }

    pub fn describe_classic(&self, id: &str) -> Result<ClassicDescription, GroupError> {
        match &self.groups.get(id).ok_or(GroupError::NO_GROUP)?.membership {
            Membership::Classic(classic) => Ok(classic.describe()),
            Membership::Consumer(_) => {
                Err(GroupError::NotFound("the group does not use the classic protocol"))
            }
        }
    }

    pub fn describe_consumer(&self, id: &str) -> Result<ConsumerDescription, GroupError> {
        match &self.groups.get(id).ok_or(GroupError::NO_GROUP)?.membership {
            Membership::Classic(_) => Err(GroupError::IS_CLASSIC),
            Membership::Consumer(consumer) => Ok(consumer.describe()),
        }
    }

    /// Checks that the group exists or may be created.
    fn check_can_create(&self, id: &str, context: &GroupContext<'_>) -> Result<(), GroupError> {
        if self.groups.contains_key(id) {
            return Ok(());
        }
        if self.groups.len() >= MAX_GROUPS {
            return Err(GroupError::TooManyGroups);
        }
        if !context.headroom.admits_new {
            return Err(GroupError::OverBudget);
        }
        Ok(())
    }

    /// Runs one input on one group. `apply` may change the group, create it by filling the
    /// `Option`, or delete it by emptying the `Option`. This method then updates the timers and the
    /// size, and queues the effect.
    fn update_group<T>(
        &mut self,
        id: &str,
        context: GroupContext<'_>,
        apply: impl FnOnce(&mut Option<Group<W>>, &mut GroupUpdate<'_, W>) -> T,
    ) -> T {
        let mut slot = self.groups.remove(id);
        let spare_bytes = slot.as_ref().map_or(0, Group::spare_bytes);
        let previous_epoch = slot.as_ref().map(|group| group.membership.epoch());
        if let Some(group) = &slot {
            self.size_bytes -= group.size_bytes(id);
            if let Some(deadline) = group.timer {
                let was_scheduled = self.timers.remove(&(deadline, id.to_owned()));
                assert!(was_scheduled, "the timer of group {id:?} is missing");
            }
        }

        let mut update = GroupUpdate::new(id, context, spare_bytes);
        let outcome = apply(&mut slot, &mut update);

        if let Some(mut group) = slot {
            group.finish_update(&mut update);
            if let Some(previous_epoch) = previous_epoch {
                group.membership.epoch().assert_follows(previous_epoch);
            }
            if let Some(deadline) = group.timer {
                self.timers.insert((deadline, id.to_owned()));
            }
            self.size_bytes += group.size_bytes(id);
            self.groups.insert(id.to_owned(), group);
        }
        if !update.effect.records.is_empty() || !update.effect.responses.is_empty() {
            self.effects.push_back(update.effect);
        }
        outcome
    }

    /// Checks the invariants that span all groups, in debug builds. It runs only after loading and
    /// after timers, because it visits every group. Each update checks its own group.
    fn check_invariants(&self) {
        if !cfg!(debug_assertions) {
            return;
        }
        let size_bytes: usize = self.groups.iter().map(|(id, group)| group.size_bytes(id)).sum();
        debug_assert_eq!(self.size_bytes, size_bytes, "the size differs from the groups' sum");
        let timers = self.groups.iter().filter_map(|(id, group)| Some((group.timer?, id.clone())));
        debug_assert_eq!(self.timers, timers.collect(), "a timer is missing or stale");
        for (id, group) in &self.groups {
            for producer in group.offsets.pending_producers() {
                let is_listed =
                    self.transactions.get(&producer).is_some_and(|groups| groups.contains(id));
                debug_assert!(
                    is_listed,
                    "no marker of producer {producer} would reach group {id:?}"
                );
            }
        }
    }
}

impl JoinRequest {
    /// Performs the checks that do not need the group's state.
    pub fn check(&self, group: &str, settings: &GroupSettings) -> Result<(), GroupError> {
        if !(1..=MAX_GROUP_ID_BYTES).contains(&group.len()) {
            return Err(GroupError::InvalidGroupId);
        }
        let session_timeouts =
            settings.classic_min_session_timeout..=settings.classic_max_session_timeout;
        if !session_timeouts.contains(&self.session_timeout) {
            return Err(GroupError::InvalidSessionTimeout);
        }
        if self.protocols.len() > MAX_PROTOCOLS
            || Protocol::size_bytes(&self.protocols) > MAX_REQUEST_DATA_BYTES
        {
            return Err(GroupError::InvalidRequest(
                "a member may offer at most 64 protocols, with at most 8 MiB of metadata",
            ));
        }
        Ok(())
    }
}

fn next_expiration_check(context: &GroupContext<'_>) -> Moment {
    context.now + EXPIRATION_CHECK_INTERVAL.min(context.settings.offsets_retention / 4)
}
