//! The context of one input to one group, and the records and responses that the input produces.

use std::ops::Deref;

use millrace_ids::{Moment, Timestamp};
use millrace_metadata::ClusterState;
use millrace_metadata::settings::GroupSettings;

use crate::record::{Key, Value};
use crate::{CoordinatorRecord, DelayedResponse, GroupError, MemoryHeadroom};

/// The time, the memory budget and the cluster state, which the group coordinator is given with
/// each input.
#[derive(Clone, Copy, Debug)]
pub struct GroupContext<'a> {
    /// The reading of the monotonic clock. Sessions and rebalance timeouts use it.
    pub now: Moment,
    /// The upper bound on the wall-clock time. State is timestamped with it, and never expires by
    /// it.
    pub latest: Timestamp,
    /// The lower bound on the wall-clock time. State expires by it.
    pub earliest: Timestamp,
    pub headroom: MemoryHeadroom,
    pub state: &'a ClusterState,
    pub settings: &'a GroupSettings,
}

/// The result of one input to one group. The caller appends the records as one batch, and sends the
/// responses once the batch is committed. `W` is the caller's handle on a waiting client.
#[derive(Debug)]
pub struct Effect<W> {
    pub group: String,
    /// The id and epoch of the producer whose transaction the records belong to, if any.
    ///
    /// Invariant: the records of a transaction are all offset commits.
    pub producer: Option<(i64, i16)>,
    pub records: Vec<CoordinatorRecord>,
    pub responses: Vec<(W, DelayedResponse)>,
}

/// Collects the effect of one input while a group handles that input. It dereferences to the
/// input's [`GroupContext`].
#[derive(Debug)]
pub(crate) struct GroupUpdate<'a, W> {
    pub(crate) context: GroupContext<'a>,
    pub(crate) effect: Effect<W>,
    /// How many bytes the group may still grow by during this update.
    pub(crate) free_bytes: usize,
    /// Whether the size of the members must be measured again. Commits and most heartbeats leave it
    /// unset, so that they need not visit every member.
    pub(crate) has_changed_members: bool,
}

impl<'a, W> Deref for GroupUpdate<'a, W> {
    type Target = GroupContext<'a>;

    fn deref(&self) -> &GroupContext<'a> {
        &self.context
    }
}

impl<'a, W> GroupUpdate<'a, W> {
    /// Starts an update of the group `id`. `spare_bytes` is memory that the group has reserved and
    /// does not use.
    pub(crate) fn new(id: &str, context: GroupContext<'a>, spare_bytes: usize) -> Self {
        let effect = Effect {
            group: id.to_owned(),
            producer: None,
            records: Vec::new(),
            responses: Vec::new(),
        };
        let free_bytes = context.headroom.free_bytes.saturating_add(spare_bytes);
        GroupUpdate { context, effect, free_bytes, has_changed_members: false }
    }

    /// Returns the id of the producer whose transaction this update belongs to, if any.
    pub(crate) fn producer_id(&self) -> Option<i64> {
        self.effect.producer.map(|(id, _epoch)| id)
    }

    pub(crate) fn write(&mut self, key: Key<'_>, value: Value<'_>) {
        self.append(key, Some(value.encode(self.state)));
    }

    pub(crate) fn write_tombstone(&mut self, key: Key<'_>) {
        self.append(key, None);
    }

    fn append(&mut self, key: Key<'_>, value: Option<Vec<u8>>) {
        let level = self.state.format_level();
        assert!(level.allows(key.min_level()), "format level {level} cannot store {key:?}");
        let is_offset = matches!(key, Key::Offset(..));
        assert!(is_offset || self.effect.producer.is_none(), "a transaction cannot store {key:?}");
        self.has_changed_members |= !is_offset;
        self.effect.records.push(CoordinatorRecord { key: key.encode(&self.effect.group), value });
    }

    /// Takes the memory for a change from the budget. Call it before making the change.
    pub(crate) fn reserve(&mut self, size_bytes: usize) -> Result<(), GroupError> {
        self.free_bytes = self.free_bytes.checked_sub(size_bytes).ok_or(GroupError::OverBudget)?;
        Ok(())
    }

    pub(crate) fn respond(&mut self, waiter: W, response: DelayedResponse) {
        self.effect.responses.push((waiter, response));
    }

    pub(crate) fn reject_join(&mut self, waiter: W, member: &str, error: GroupError) {
        self.respond(waiter, DelayedResponse::Join(member.to_owned(), Err(error)));
    }

    pub(crate) fn log_member_event(&self, member: &str, event: &str) {
        tracing::info!(group = self.effect.group, member, "{event}");
    }
}
