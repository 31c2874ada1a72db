//! The groups of one partition of `__consumer_offsets`, and the way to each.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use millrace_ids::{Moment, Timestamp};
use millrace_metadata::settings::GroupSettings;
use millrace_metadata::{ClusterState, UncleanTruncations};

use crate::classic::Classic;
use crate::consumer::Consumer;
use crate::group::{Group, Members};
use crate::step::Step;
use crate::*;

/// As in Kafka. An empty group without offsets stays up to this long.
const EXPIRY_INTERVAL: Duration = Duration::from_secs(600);
const MAX_PROTOCOLS: usize = 64;
const MAX_GROUPS: usize = 20_000;

/// `W` is the caller's handle on a client that waits.
#[derive(Debug)]
pub struct GroupCoordinator<W> {
    groups: BTreeMap<String, Group<W>>,
    timers: BTreeSet<(Moment, String)>,
    /// By producer, the groups that may have offsets in its open transaction.
    transactions: BTreeMap<i64, BTreeSet<String>>,
    expiry_due: Moment,
    /// The truncations that have been applied to every group.
    truncations: Arc<UncleanTruncations>,
    /// The sum of the groups' sizes.
    size_bytes: usize,
    effects: VecDeque<Effect<W>>,
}

impl<W> GroupCoordinator<W> {
    pub(crate) fn of(
        groups: BTreeMap<String, Group<W>>,
        transactions: BTreeMap<i64, BTreeSet<String>>,
        around: GroupContext<'_>,
    ) -> GroupCoordinator<W> {
        let (ids, expiry_due) = (Vec::from_iter(groups.keys().cloned()), next_expiry(&around));
        let size_bytes = groups.iter().map(|(id, group)| group.size_bytes(id)).sum();
        let mut shard = GroupCoordinator {
            groups,
            timers: BTreeSet::new(),
            transactions,
            expiry_due,
            truncations: Arc::default(),
            size_bytes,
            effects: VecDeque::new(),
        };
        for id in &ids {
            shard.step(id, around, |_, step| step.has_changed_members = true);
        }
        shard.handle_cluster_state(around);
        shard
    }

    /// An estimate of the memory that the groups take.
    pub fn size_bytes(&self) -> usize {
        self.size_bytes
    }

    /// Takes in the cluster state. Call it before every other input or read that comes with a newer
    /// one. It costs a comparison unless a partition has been truncated.
    pub fn handle_cluster_state(&mut self, around: GroupContext<'_>) {
        let truncations = around.state.truncations();
        if Arc::ptr_eq(&self.truncations, truncations) {
            return;
        }
        let applied = std::mem::replace(&mut self.truncations, truncations.clone());
        if applied == *truncations {
            return;
        }
        for id in Vec::from_iter(self.groups.keys().cloned()) {
            self.step(&id, around, |group, step| {
                group.as_mut().map(|it| it.apply_truncations(step))
            });
        }
    }

    pub fn poll_effect(&mut self) -> Option<Effect<W>> {
        self.effects.pop_front()
    }

    /// When to call [`GroupCoordinator::handle_timer`].
    pub fn next_timer(&self) -> Moment {
        self.timers.first().map_or(self.expiry_due, |(at, _)| self.expiry_due.min(*at))
    }

    pub fn handle_timer(&mut self, around: GroupContext<'_>) {
        let due = self.timers.iter().take_while(|(at, _)| *at <= around.now);
        for id in Vec::from_iter(due.map(|(_, id)| id.clone())) {
            self.step(&id, around, |group, step| group.as_mut().map(|it| it.handle_timer(step)));
        }
        if self.expiry_due <= around.now {
            self.expiry_due = next_expiry(&around);
            for id in Vec::from_iter(self.groups.keys().cloned()) {
                self.step(&id, around, |group, step| {
                    group.take_if(|it| !it.expire(step)).map(|it| it.erase(step))
                });
            }
        }
    }

    /// `join` has passed [`JoinRequest::check`].
    pub fn handle_join(
        &mut self,
        id: &str,
        join: JoinRequest,
        waiter: W,
        around: GroupContext<'_>,
    ) {
        let room = self.check_room(id, &around);
        self.step(id, around, |group, step| {
            if group.is_none() && !join.member_id.is_empty() {
                return step.refuse_join(waiter, &join.member_id, GroupError::UnknownMemberId);
            } else if let Err(error) = room {
                return step.refuse_join(waiter, "", error);
            }
            let found = || {
                let classic = Classic::new(around.latest);
                classic.store(step);
                Group::new(Members::Classic(classic))
            };
            group.get_or_insert_with(found).join(step, join, waiter);
        });
    }

    pub fn handle_sync(
        &mut self,
        id: &str,
        sync: SyncRequest<'_>,
        waiter: W,
        around: GroupContext<'_>,
    ) {
        self.step(id, around, |group, step| match group.as_mut().map(|it| &mut it.members) {
            Some(Members::Classic(classic)) => classic.sync(step, sync, waiter),
            Some(Members::Consumer(consumer)) => {
                step.answer(waiter, DelayedResponse::Sync(consumer.sync(&around, &sync)))
            }
            None => step.answer(waiter, DelayedResponse::Sync(Err(GroupError::UnknownMemberId))),
        });
    }

    pub fn handle_heartbeat(
        &mut self,
        id: &str,
        from: MemberIdentity<'_>,
        around: GroupContext<'_>,
    ) -> Result<(), GroupError> {
        self.step(id, around, |group, step| {
            match &mut group.as_mut().ok_or(GroupError::UnknownMemberId)?.members {
                Members::Classic(classic) => classic.heartbeat(around.now, from),
                Members::Consumer(consumer) => consumer.classic_heartbeat(step, from),
            }
        })
    }

    /// The senders' epochs do not count.
    pub fn handle_leave(
        &mut self,
        id: &str,
        leaving: &[MemberIdentity<'_>],
        around: GroupContext<'_>,
    ) -> Vec<Result<(), GroupError>> {
        self.step(id, around, |group, step| match group.as_mut().map(|it| &mut it.members) {
            Some(Members::Classic(classic)) => classic.leave(step, leaving),
            Some(Members::Consumer(consumer)) => consumer.classic_leave(step, leaving),
            None => vec![Err(GroupError::UnknownMemberId); leaving.len()],
        })
    }

    /// `beat` has passed [`ConsumerHeartbeatRequest::check`].
    pub fn handle_consumer_heartbeat(
        &mut self,
        id: &str,
        beat: ConsumerHeartbeatRequest,
        around: GroupContext<'_>,
    ) -> Result<ConsumerHeartbeatResponse, GroupError> {
        let room = self.check_room(id, &around);
        self.step(id, around, |group, step| {
            if beat.is_joining() {
                room?;
                group.get_or_insert_with(|| Group::new(Members::Consumer(Consumer::default())));
            }
            group.as_mut().ok_or(GroupError::NO_GROUP)?.consumer_heartbeat(step, beat)
        })
    }

    pub fn handle_commit(
        &mut self,
        id: &str,
        from: MemberIdentity<'_>,
        how: CommitKind,
        offsets: Vec<(NamedPartition, OffsetAndMetadata)>,
        around: GroupContext<'_>,
    ) -> Result<Vec<Result<(), GroupError>>, GroupError> {
        let sizes =
            offsets.iter().map(|((topic, _), it)| id.len() + topic.len() + it.metadata.len());
        if id.len() > MAX_GROUP_ID_BYTES {
            return Err(GroupError::InvalidGroupId);
        } else if sizes.sum::<usize>() > MAX_STATEMENT_BYTES {
            return Err(GroupError::CommitTooLarge);
        } else if from.epoch < 0 {
            self.check_room(id, &around)?;
        }
        let outcomes = self.step(id, around, |group, step| {
            if from.epoch < 0 {
                group.get_or_insert_with(|| {
                    Group::new(Members::Classic(Classic::new(around.latest)))
                });
            }
            let missing = if how == (CommitKind::Plain { can_state_epoch: true }) {
                GroupError::NO_GROUP
            } else {
                GroupError::IllegalGeneration
            };
            group.as_mut().ok_or(missing)?.commit(step, from, how, offsets)
        })?;
        if let CommitKind::InTransaction(producer, _) = how
            && outcomes.iter().any(Result::is_ok)
        {
            self.transactions.entry(producer).or_default().insert(id.to_owned());
        }
        Ok(outcomes)
    }

    /// The caller has appended this producer's marker.
    pub fn handle_marker(&mut self, producer: i64, commits: bool) {
        for id in self.transactions.remove(&producer).unwrap_or_default() {
            if let Some(group) = self.groups.get_mut(&id) {
                self.size_bytes -= group.offsets.size_bytes();
                group.offsets.end_transaction(producer, commits);
                self.size_bytes += group.offsets.size_bytes();
            }
        }
    }

    /// The partitions whose offsets an open transaction may yet change.
    pub fn unstable_partitions(&self, id: &str) -> BTreeSet<NamedPartition> {
        self.groups.get(id).into_iter().flat_map(|it| it.offsets.unstable()).cloned().collect()
    }

    /// The offsets of the partitions asked for that have one; or all.
    pub fn offsets(
        &self,
        id: &str,
        from: Option<MemberIdentity<'_>>,
        asked: Option<&[NamedPartition]>,
        state: &ClusterState,
    ) -> Result<BTreeMap<NamedPartition, OffsetAndMetadata>, GroupError> {
        let Some(Group { members, offsets, .. }) = self.groups.get(id) else {
            return Ok(BTreeMap::new());
        };
        if let (Members::Consumer(consumer), Some(from)) = (members, from) {
            consumer.check_sender(from, true)?;
        }
        let some = asked.into_iter().flatten().filter_map(|it| Some((it, offsets.get(it)?)));
        let found = some.chain(asked.is_none().then(|| offsets.stable()).into_iter().flatten());
        let found = found.filter(|(partition, it)| {
            state.topic_by_name(&partition.0).is_some() && !it.is_orphaned(partition, state)
        });
        Ok(found.map(|(partition, it)| (partition.clone(), it.clone())).collect())
    }

    /// Since when a group's offset has had its present value. Committing it again does not count.
    pub fn offset_unchanged_since(
        &self,
        id: &str,
        partition: &NamedPartition,
    ) -> Option<Timestamp> {
        self.groups.get(id)?.offsets.still_since(partition)
    }

    /// The groups that have offsets: whether each has members, and how many offsets.
    pub fn groups_with_offsets(&self) -> impl Iterator<Item = (&str, bool, usize)> {
        let readers = self.groups.iter().filter(|(_, it)| it.offsets.stable().len() > 0);
        readers.map(|(id, it)| (id.as_str(), !it.is_empty(), it.offsets.stable().len()))
    }

    pub fn handle_delete_offsets(
        &mut self,
        id: &str,
        asked: &[NamedPartition],
        around: GroupContext<'_>,
    ) -> Result<Vec<Result<(), GroupError>>, GroupError> {
        self.step(id, around, |group, step| {
            group.as_mut().ok_or(GroupError::NO_GROUP)?.delete_offsets(step, asked)
        })
    }

    pub fn handle_delete_group(
        &mut self,
        id: &str,
        around: GroupContext<'_>,
    ) -> Result<(), GroupError> {
        self.step(id, around, |group, step| {
            group.as_ref().ok_or(GroupError::NO_GROUP)?;
            group.take_if(|it| it.is_empty()).map(|it| it.erase(step)).ok_or(GroupError::NotEmpty)
        })
    }

    pub fn list(&self) -> impl Iterator<Item = GroupListing> {
        self.groups.iter().map(|(id, group)| group.listed(id))
    }

    pub fn describe_classic(&self, id: &str) -> Result<ClassicDescription, GroupError> {
        match &self.groups.get(id).ok_or(GroupError::NO_GROUP)?.members {
            Members::Classic(classic) => Ok(classic.describe()),
            Members::Consumer(_) => {
                Err(GroupError::NotFound("the group does not use the classic protocol"))
            }
        }
    }

    pub fn describe_consumer(&self, id: &str) -> Result<ConsumerDescription, GroupError> {
        match &self.groups.get(id).ok_or(GroupError::NO_GROUP)?.members {
            Members::Classic(_) => Err(GroupError::IS_CLASSIC),
            Members::Consumer(consumer) => Ok(consumer.describe()),
        }
    }

    fn check_room(&self, id: &str, around: &GroupContext<'_>) -> Result<(), GroupError> {
        if self.groups.contains_key(id) {
            Ok(())
        } else if self.groups.len() >= MAX_GROUPS {
            Err(GroupError::TooManyGroups)
        } else if !around.headroom.admits_new {
            Err(GroupError::OverBudget)
        } else {
            Ok(())
        }
    }

    /// Lets `act` change, make or end a group.
    fn step<T>(
        &mut self,
        id: &str,
        surroundings: GroupContext<'_>,
        act: impl FnOnce(&mut Option<Group<W>>, &mut Step<'_, W>) -> T,
    ) -> T {
        let effect = Effect {
            group: id.to_owned(),
            producer: None,
            records: Vec::new(),
            responses: Vec::new(),
        };
        let mut slot = self.groups.remove(id);
        let spare_bytes = slot.as_ref().map_or(0, Group::spare_bytes);
        let free_bytes = surroundings.headroom.free_bytes.saturating_add(spare_bytes);
        let mut step = Step { surroundings, effect, free_bytes, has_changed_members: false };
        self.size_bytes -= slot.as_ref().map_or(0, |group| group.size_bytes(id));
        if let Some(at) = slot.as_ref().and_then(|group| group.timer) {
            self.timers.remove(&(at, id.to_owned()));
        }
        let outcome = act(&mut slot, &mut step);
        if let Some(mut group) = slot {
            group.timer = group.settle(&mut step);
            self.timers.extend(group.timer.map(|at| (at, id.to_owned())));
            self.size_bytes += group.size_bytes(id);
            self.groups.insert(id.to_owned(), group);
        }
        if !step.effect.records.is_empty() || !step.effect.responses.is_empty() {
            self.effects.push_back(step.effect);
        }
        outcome
    }
}

impl JoinRequest {
    /// Checks what can be without the group.
    pub fn check(&self, group: &str, settings: &GroupSettings) -> Result<(), GroupError> {
        if !(1..=MAX_GROUP_ID_BYTES).contains(&group.len()) {
            Err(GroupError::InvalidGroupId)
        } else if !(settings.classic_min_session_timeout..=settings.classic_max_session_timeout)
            .contains(&self.session_timeout)
        {
            Err(GroupError::InvalidSessionTimeout)
        } else if self.protocols.len() > MAX_PROTOCOLS
            || Protocol::size_bytes(&self.protocols) > MAX_STATEMENT_BYTES
        {
            Err(GroupError::InvalidRequest("a member offers at most 64 protocols, in 8 MiB"))
        } else {
            Ok(())
        }
    }
}

fn next_expiry(around: &GroupContext<'_>) -> Moment {
    around.now + EXPIRY_INTERVAL.min(around.settings.offsets_retention / 4)
}
