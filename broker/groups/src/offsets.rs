//! A group's offsets: those committed, and those that wait for their transactions.

use std::collections::BTreeMap;

use millrace_ids::{LeaderEpoch, Timestamp};
use millrace_metadata::ClusterState;

use crate::record::{Key, Value};
use crate::step::Step;
use crate::{NamedPartition, OffsetAndMetadata, size};

/// Of two records for a partition, the later wins whichever ends first, as it does in compaction.
#[derive(Debug, Default)]
pub(crate) struct Offsets {
    stable: BTreeMap<NamedPartition, Stable>,
    /// Each with its producer, oldest first, and all later than the stable one.
    pending: BTreeMap<NamedPartition, Vec<(i64, StoredOffset)>>,
    /// The memory that both maps take. Every change keeps it up to date.
    size_bytes: usize,
}

#[derive(Clone, Debug)]
pub(crate) struct StoredOffset {
    pub(crate) committed: OffsetAndMetadata,
    /// The leader epoch of the partition's last truncation that the offset takes into account.
    /// Only later truncations can rewind it.
    pub(crate) truncation_epoch: Option<LeaderEpoch>,
}

#[derive(Debug)]
struct Stable {
    stored: StoredOffset,
    /// When this offset was first committed, as far as compaction has left that in the log.
    since: Timestamp,
}

impl Offsets {
    pub(crate) fn is_empty(&self) -> bool {
        self.stable.is_empty() && self.pending.is_empty()
    }

    pub(crate) fn size_bytes(&self) -> usize {
        self.size_bytes
    }

    pub(crate) fn get(&self, partition: &NamedPartition) -> Option<&OffsetAndMetadata> {
        Some(&self.stable.get(partition)?.stored.committed)
    }

    pub(crate) fn still_since(&self, partition: &NamedPartition) -> Option<Timestamp> {
        Some(self.stable.get(partition)?.since)
    }

    pub(crate) fn stable(
        &self,
    ) -> impl ExactSizeIterator<Item = (&NamedPartition, &OffsetAndMetadata)> {
        self.stable.iter().map(|(partition, stable)| (partition, &stable.stored.committed))
    }

    /// The partitions whose offsets an open transaction may yet change.
    pub(crate) fn unstable(&self) -> impl Iterator<Item = &NamedPartition> {
        self.pending.keys()
    }

    /// How much of the budget a commit needs. Replacing an offset needs none, even if the new one
    /// is pending beside it for a while, so that transactional producers go on at the bound too.
    pub(crate) fn growth_bytes(
        &self,
        partition: &NamedPartition,
        committed: &OffsetAndMetadata,
        producer: Option<i64>,
    ) -> usize {
        let pending = self.pending.get(partition).map_or(&[][..], Vec::as_slice);
        let own = pending.iter().find(|(id, _)| Some(*id) == producer);
        let replaced = match own {
            Some((_, stored)) => Some(&stored.committed),
            None if producer.is_some() && !pending.is_empty() => None,
            None => self.get(partition),
        };
        let replaced_bytes = replaced.map_or(0, |old| size::offset(partition, old));
        size::offset(partition, committed).saturating_sub(replaced_bytes)
    }

    pub(crate) fn commit<W>(
        &mut self,
        step: &mut Step<'_, W>,
        partition: NamedPartition,
        committed: OffsetAndMetadata,
    ) {
        let stored = StoredOffset::new(&partition, committed, step.state);
        step.write(Key::Offset(&partition.0, partition.1), Value::Offset(&stored));
        self.put(partition, stored, step.effect.producer.map(|(id, _)| id));
    }

    pub(crate) fn put(
        &mut self,
        partition: NamedPartition,
        stored: StoredOffset,
        producer: Option<i64>,
    ) {
        self.size_bytes += size::offset(&partition, &stored.committed);
        let Some(producer) = producer else {
            self.remove_pending(&partition);
            self.size_bytes -= make_stable(&mut self.stable, partition, stored);
            return;
        };
        let pending =
            self.pending.entry(partition.clone()).or_insert_with(|| Vec::with_capacity(1));
        for (_, replaced) in pending.extract_if(.., |(other, _)| *other == producer) {
            self.size_bytes -= size::offset(&partition, &replaced.committed);
        }
        pending.push((producer, stored));
    }

    /// Returns whether there was an offset.
    pub(crate) fn remove(&mut self, partition: &NamedPartition) -> bool {
        let was_pending = self.remove_pending(partition);
        let Some(removed) = self.stable.remove(partition) else { return was_pending };
        self.size_bytes -= size::offset(partition, &removed.stored.committed);
        true
    }

    pub(crate) fn end_transaction(&mut self, producer: i64, commits: bool) {
        self.pending.retain(|partition, pending| {
            let Some(at) = pending.iter().position(|(id, _)| *id == producer) else { return true };
            let (_, stored) = pending.remove(at);
            if commits {
                for (_, overtaken) in pending.drain(..at) {
                    self.size_bytes -= size::offset(partition, &overtaken.committed);
                }
                self.size_bytes -= make_stable(&mut self.stable, partition.clone(), stored);
            } else {
                self.size_bytes -= size::offset(partition, &stored.committed);
            }
            !pending.is_empty()
        });
    }

    /// One that a transaction may yet replace stays.
    pub(crate) fn delete_if<W>(
        &mut self,
        step: &mut Step<'_, W>,
        mut is_over: impl FnMut(&NamedPartition, &OffsetAndMetadata) -> bool,
    ) {
        let over = self.stable.extract_if(.., |named, it| {
            !self.pending.contains_key(named) && is_over(named, &it.stored.committed)
        });
        for (partition, removed) in over {
            self.size_bytes -= size::offset(&partition, &removed.stored.committed);
            step.erase(Key::Offset(&partition.0, partition.1));
        }
    }

    pub(crate) fn erase<W>(self, step: &mut Step<'_, W>) {
        let only_pending = self.pending.keys().filter(|named| !self.stable.contains_key(named));
        for (topic, index) in only_pending.chain(self.stable.keys()) {
            step.erase(Key::Offset(topic, *index));
        }
    }

    /// Lets `rewind` lower each offset, stable or pending. It returns whether it has done so.
    ///
    /// Loading rewinds the same offsets again, so the records that this writes only serve those
    /// who read the topic. None is written over a pending offset, which it would cancel.
    pub(crate) fn rewind<W>(
        &mut self,
        step: &mut Step<'_, W>,
        mut rewind: impl FnMut(&NamedPartition, &mut StoredOffset) -> bool,
    ) {
        for (partition, pending) in &mut self.pending {
            pending.iter_mut().for_each(|(_, stored)| _ = rewind(partition, stored));
        }
        for (partition, Stable { stored, .. }) in &mut self.stable {
            if rewind(partition, stored) && !self.pending.contains_key(partition) {
                step.write(Key::Offset(&partition.0, partition.1), Value::Offset(stored));
            }
        }
    }

    fn remove_pending(&mut self, partition: &NamedPartition) -> bool {
        let Some(removed) = self.pending.remove(partition) else { return false };
        for (_, stored) in removed {
            self.size_bytes -= size::offset(partition, &stored.committed);
        }
        true
    }
}

/// Returns the size of the offset that it replaces.
fn make_stable(
    stable: &mut BTreeMap<NamedPartition, Stable>,
    partition: NamedPartition,
    stored: StoredOffset,
) -> usize {
    let place = |it: &StoredOffset| (it.committed.topic_id, it.committed.offset);
    let replaced = stable.get(&partition);
    let replaced_bytes = replaced.map_or(0, |old| size::offset(&partition, &old.stored.committed));
    let same = replaced.filter(|old| place(&old.stored) == place(&stored));
    let since = same.map_or(stored.committed.commit_timestamp, |old| old.since);
    stable.insert(partition, Stable { stored, since });
    replaced_bytes
}

impl OffsetAndMetadata {
    /// Whether its topic is gone. It must not be taken for an offset of a later topic of that name.
    ///
    /// The cluster forgets a deletion in time, so another topic under the name is proof of one too.
    pub(crate) fn is_orphaned(&self, (name, _): &NamedPartition, state: &ClusterState) -> bool {
        match (self.topic_id, state.topic_by_name(name)) {
            (Some(id), Some(topic)) => topic.id != id,
            (Some(id), None) => state.is_topic_deleted(id),
            (None, topic) => topic.is_none(),
        }
    }
}
