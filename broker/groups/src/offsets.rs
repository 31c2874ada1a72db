//! A group's offsets: those committed, and those that wait for their transactions.

use std::collections::BTreeMap;

use millrace_cluster::{ClusterState, Timestamp};

use crate::record::{Key, Value};
use crate::step::Step;
use crate::{Committed, Named};

/// Of two records for a partition, the later wins whichever ends first, as it does in compaction.
#[derive(Debug, Default)]
pub(crate) struct Offsets {
    pub(crate) stable: BTreeMap<Named, Stable>,
    /// Each with its producer, oldest first, and all later than the stable one.
    pub(crate) pending: BTreeMap<Named, Vec<(i64, Committed)>>,
}

#[derive(Debug)]
pub(crate) struct Stable {
    pub(crate) committed: Committed,
    /// When this offset was first committed, as far as compaction has left that in the log.
    pub(crate) since: Timestamp,
}

impl Offsets {
    pub(crate) fn is_empty(&self) -> bool {
        self.stable.is_empty() && self.pending.is_empty()
    }

    pub(crate) fn commit<W>(
        &mut self,
        step: &mut Step<'_, W>,
        partition: Named,
        committed: Committed,
    ) {
        step.write(Key::Offset(&partition.0, partition.1), Value::Offset(&committed));
        self.put(partition, Some(committed), step.effect.producer.map(|(id, _)| id));
    }

    /// Returns whether there was an offset.
    pub(crate) fn put(
        &mut self,
        partition: Named,
        committed: Option<Committed>,
        producer: Option<i64>,
    ) -> bool {
        if let Some((producer, committed)) = producer.zip(committed.clone()) {
            let pending = self.pending.entry(partition).or_default();
            pending.retain(|(other, _)| *other != producer);
            pending.push((producer, committed));
            return true;
        }
        let was_pending = self.pending.remove(&partition).is_some();
        let replaced = match committed {
            Some(committed) => settle(&mut self.stable, partition, committed),
            None => self.stable.remove(&partition).is_some(),
        };
        was_pending || replaced
    }

    pub(crate) fn end_transaction(&mut self, producer: i64, commits: bool) {
        self.pending.retain(|partition, pending| {
            if let Some(at) = pending.iter().position(|(id, _)| *id == producer) {
                let (_, committed) = pending.remove(at);
                if commits {
                    pending.drain(..at);
                    settle(&mut self.stable, partition.clone(), committed);
                }
            }
            !pending.is_empty()
        });
    }

    /// One that a transaction may yet replace stays.
    pub(crate) fn delete_if<W>(
        &mut self,
        step: &mut Step<'_, W>,
        mut is_over: impl FnMut(&Named, &Committed) -> bool,
    ) {
        let over = self.stable.extract_if(.., |named, it| {
            !self.pending.contains_key(named) && is_over(named, &it.committed)
        });
        for ((topic, index), _) in over {
            step.erase(Key::Offset(&topic, index));
        }
    }
}

/// Returns whether there was an offset.
fn settle(stable: &mut BTreeMap<Named, Stable>, partition: Named, committed: Committed) -> bool {
    let place = |it: &Committed| (it.topic, it.offset);
    let same = stable.get(&partition).filter(|old| place(&old.committed) == place(&committed));
    let since = same.map_or(committed.at, |old| old.since);
    stable.insert(partition, Stable { committed, since }).is_some()
}

impl Committed {
    /// Such an offset must not be taken for one of a later topic of that name.
    pub(crate) fn is_orphaned(&self, (name, _): &Named, state: &ClusterState) -> bool {
        self.topic.map_or_else(|| state.topic_named(name).is_none(), |id| state.is_deleted(id))
    }
}
