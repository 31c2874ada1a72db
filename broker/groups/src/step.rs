//! What one input to one group sees, and what comes of it.

use std::ops::Deref;

use millrace_cluster::settings::GroupSettings;
use millrace_cluster::{ClusterState, Moment, Timestamp};

use crate::record::{Key, Value};
use crate::{Answer, Entry, GroupError};

#[derive(Clone, Copy, Debug)]
pub struct Surroundings<'a> {
    pub now: Moment,
    pub wall: Timestamp,
    pub state: &'a ClusterState,
    pub settings: &'a GroupSettings,
}

/// Append the entries, as one batch; then give the answers. `W` is the caller's handle on a client.
#[derive(Debug)]
pub struct Effect<W> {
    pub group: String,
    /// The id and epoch of the producer whose transaction the entries are part of.
    pub producer: Option<(i64, i16)>,
    pub entries: Vec<Entry>,
    pub answers: Vec<(W, Answer)>,
}

#[derive(Debug)]
pub(crate) struct Step<'a, W> {
    pub(crate) surroundings: Surroundings<'a>,
    pub(crate) effect: Effect<W>,
}

impl<'a, W> Deref for Step<'a, W> {
    type Target = Surroundings<'a>;

    fn deref(&self) -> &Surroundings<'a> {
        &self.surroundings
    }
}

impl<W> Step<'_, W> {
    pub(crate) fn write(&mut self, key: Key<'_>, value: Value<'_>) {
        let entry = Entry { key: key.encode(&self.effect.group), value: Some(value.encode()) };
        self.effect.entries.push(entry);
    }

    pub(crate) fn erase(&mut self, key: Key<'_>) {
        self.effect.entries.push(Entry { key: key.encode(&self.effect.group), value: None });
    }

    pub(crate) fn answer(&mut self, waiter: W, answer: Answer) {
        self.effect.answers.push((waiter, answer));
    }

    pub(crate) fn refuse_join(&mut self, waiter: W, member: &str, error: GroupError) {
        self.answer(waiter, Answer::Join(member.to_owned(), Err(error)));
    }

    pub(crate) fn note(&self, member: &str, what: &str) {
        tracing::info!(group = self.effect.group, member, "{what}");
    }
}
