//! What one input to one group sees, and what comes of it.

use std::ops::Deref;

use millrace_ids::{Moment, Timestamp};
use millrace_metadata::ClusterState;
use millrace_metadata::settings::GroupSettings;

use crate::record::{Key, Value};
use crate::{CoordinatorRecord, DelayedResponse, GroupError, MemoryHeadroom};

#[derive(Clone, Copy, Debug)]
pub struct GroupContext<'a> {
    pub now: Moment,
    /// The latest that the time of day may be. State is stamped with it, and never expires by it.
    pub latest: Timestamp,
    /// The earliest that the time of day may be. State expires by it.
    pub earliest: Timestamp,
    pub headroom: MemoryHeadroom,
    pub state: &'a ClusterState,
    pub settings: &'a GroupSettings,
}

/// Append the entries, as one batch; then give the answers. `W` is the caller's handle on a client.
#[derive(Debug)]
pub struct Effect<W> {
    pub group: String,
    /// The id and epoch of the producer whose transaction the entries are part of.
    pub producer: Option<(i64, i16)>,
    pub records: Vec<CoordinatorRecord>,
    pub responses: Vec<(W, DelayedResponse)>,
}

#[derive(Debug)]
pub(crate) struct Step<'a, W> {
    pub(crate) surroundings: GroupContext<'a>,
    pub(crate) effect: Effect<W>,
    /// How much the group may still grow in this step.
    pub(crate) free_bytes: usize,
    /// The members' size must be measured again. Commits and most heartbeats leave this unset.
    pub(crate) has_changed_members: bool,
}

impl<'a, W> Deref for Step<'a, W> {
    type Target = GroupContext<'a>;

    fn deref(&self) -> &GroupContext<'a> {
        &self.surroundings
    }
}

impl<W> Step<'_, W> {
    pub(crate) fn write(&mut self, key: Key<'_>, value: Value<'_>) {
        self.append(key, Some(value.encode(self.state)));
    }

    pub(crate) fn erase(&mut self, key: Key<'_>) {
        self.append(key, None);
    }

    fn append(&mut self, key: Key<'_>, value: Option<Vec<u8>>) {
        let level = self.state.format_level();
        assert!(level.allows(key.min_level()), "format level {level} cannot store {key:?}");
        self.has_changed_members |= !matches!(key, Key::Offset(..));
        self.effect.records.push(CoordinatorRecord { key: key.encode(&self.effect.group), value });
    }

    /// Takes the memory for a change from the budget, before the change is made.
    pub(crate) fn reserve(&mut self, size_bytes: usize) -> Result<(), GroupError> {
        self.free_bytes = self.free_bytes.checked_sub(size_bytes).ok_or(GroupError::OverBudget)?;
        Ok(())
    }

    pub(crate) fn answer(&mut self, waiter: W, answer: DelayedResponse) {
        self.effect.responses.push((waiter, answer));
    }

    pub(crate) fn refuse_join(&mut self, waiter: W, member: &str, error: GroupError) {
        self.answer(waiter, DelayedResponse::Join(member.to_owned(), Err(error)));
    }

    pub(crate) fn note(&self, member: &str, what: &str) {
        tracing::info!(group = self.effect.group, member, "{what}");
    }
}
