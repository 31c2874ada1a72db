//! A group's offsets: the committed ones, and the pending ones that wait for their transactions.

use std::collections::{BTreeMap, BTreeSet};

use millrace_ids::Timestamp;
use millrace_metadata::ClusterState;

use crate::record::{Key, StoredOffset, Value};
use crate::update::GroupUpdate;
use crate::{NamedPartition, OffsetAndMetadata, size};

/// Of two records for one partition, the later record wins, whichever of their transactions ends
/// first. Compaction would keep the same record.
#[derive(Debug, Default)]
pub(crate) struct Offsets {
    /// The committed offset of each partition.
    stable: BTreeMap<NamedPartition, StableOffset>,
    /// The offsets in open transactions, each with its producer id, the oldest first. All of them
    /// were written after the partition's committed offset.
    ///
    /// Invariant: no list is empty, and no list has two offsets of one producer.
    pending: BTreeMap<NamedPartition, Vec<(i64, StoredOffset)>>,
    /// The estimated memory of both maps.
    ///
    /// Invariant: it is the sum of the sizes of their offsets.
    size_bytes: usize,
}

#[derive(Debug)]
struct StableOffset {
    stored: StoredOffset,
    /// The time at which this offset value was first committed, as far as the compacted log shows.
    unchanged_since: Timestamp,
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

    pub(crate) fn unchanged_since(&self, partition: &NamedPartition) -> Option<Timestamp> {
        Some(self.stable.get(partition)?.unchanged_since)
    }

    pub(crate) fn stable(
        &self,
    ) -> impl ExactSizeIterator<Item = (&NamedPartition, &OffsetAndMetadata)> {
        self.stable.iter().map(|(partition, stable)| (partition, &stable.stored.committed))
    }

    /// Returns the partitions whose offsets an open transaction may still change.
    pub(crate) fn unstable(&self) -> impl Iterator<Item = &NamedPartition> {
        self.pending.keys()
    }

    /// Returns how much of the memory budget a commit needs. Replacing an offset needs none, even
    /// if the new offset is pending beside the old one for a while. Transactional producers can
    /// therefore continue while the budget is used up.
    pub(crate) fn growth_bytes(
        &self,
        partition: &NamedPartition,
        committed: &OffsetAndMetadata,
        producer: Option<i64>,
    ) -> usize {
        let pending = self.pending.get(partition).map_or(&[][..], Vec::as_slice);
        let of_producer = pending.iter().find(|(id, _)| Some(*id) == producer);
        let replaced = match of_producer {
            Some((_, stored)) => Some(&stored.committed),
            None if producer.is_some() && !pending.is_empty() => None,
            None => self.get(partition),
        };
        let replaced_bytes = replaced.map_or(0, |old| size::offset(partition, old));
        size::offset(partition, committed).saturating_sub(replaced_bytes)
    }

    /// Commits an offset and writes its record. The offset is pending if the update belongs to a
    /// transaction.
    pub(crate) fn commit<W>(
        &mut self,
        update: &mut GroupUpdate<'_, W>,
        partition: NamedPartition,
        committed: OffsetAndMetadata,
    ) {
        let stored = StoredOffset::new(&partition, committed, update.state);
        update.write(Key::Offset(&partition.0, partition.1), Value::Offset(&stored));
        self.put(partition, stored, update.producer_id());
    }

    /// Sets an offset in memory only. The offset is pending if it has a `producer`.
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

    /// Removes a partition's committed and pending offsets. Returns whether there were any.
    pub(crate) fn remove(&mut self, partition: &NamedPartition) -> bool {
        let was_pending = self.remove_pending(partition);
        let Some(removed) = self.stable.remove(partition) else { return was_pending };
        self.size_bytes -= size::offset(partition, &removed.stored.committed);
        true
    }

    /// Commits or aborts the producer's pending offsets. A commit also discards the older pending
    /// offsets of the same partitions.
    pub(crate) fn end_transaction(&mut self, producer: i64, is_commit: bool) {
        self.pending.retain(|partition, pending| {
            let Some(index) = pending.iter().position(|(id, _)| *id == producer) else {
                return true;
            };
            let (_, stored) = pending.remove(index);
            if is_commit {
                for (_, superseded) in pending.drain(..index) {
                    self.size_bytes -= size::offset(partition, &superseded.committed);
                }
                self.size_bytes -= make_stable(&mut self.stable, partition.clone(), stored);
            } else {
                self.size_bytes -= size::offset(partition, &stored.committed);
            }
            !pending.is_empty()
        });
    }

    /// Deletes the committed offsets for which `is_expired` holds. An offset that an open
    /// transaction may still replace is kept.
    pub(crate) fn delete_if<W>(
        &mut self,
        update: &mut GroupUpdate<'_, W>,
        mut is_expired: impl FnMut(&NamedPartition, &OffsetAndMetadata) -> bool,
    ) {
        let expired = self.stable.extract_if(.., |partition, stable| {
            !self.pending.contains_key(partition) && is_expired(partition, &stable.stored.committed)
        });
        for (partition, removed) in expired {
            self.size_bytes -= size::offset(&partition, &removed.stored.committed);
            update.write_tombstone(Key::Offset(&partition.0, partition.1));
        }
    }

    /// Writes a tombstone for every offset.
    pub(crate) fn write_tombstones<W>(self, update: &mut GroupUpdate<'_, W>) {
        let only_pending =
            self.pending.keys().filter(|partition| !self.stable.contains_key(partition));
        for (topic, index) in only_pending.chain(self.stable.keys()) {
            update.write_tombstone(Key::Offset(topic, *index));
        }
    }

    /// Calls `rewind` on every committed and pending offset. `rewind` may lower the offset, and
    /// returns whether it did.
    ///
    /// Loading rewinds the same offsets again, so the records that this method writes serve only
    /// the tools that read the topic. It writes no record for a partition with a pending offset,
    /// because that record would cancel the pending one.
    pub(crate) fn rewind<W>(
        &mut self,
        update: &mut GroupUpdate<'_, W>,
        mut rewind: impl FnMut(&NamedPartition, &mut StoredOffset) -> bool,
    ) {
        for (partition, pending) in &mut self.pending {
            for (_, stored) in pending {
                rewind(partition, stored);
            }
        }
        for (partition, StableOffset { stored, .. }) in &mut self.stable {
            if rewind(partition, stored) && !self.pending.contains_key(partition) {
                update.write(Key::Offset(&partition.0, partition.1), Value::Offset(stored));
            }
        }
    }

    /// Returns the id of the producer of each pending offset.
    pub(crate) fn pending_producers(&self) -> impl Iterator<Item = i64> {
        self.pending.values().flatten().map(|(producer, _)| *producer)
    }

    /// Checks the invariants of the fields.
    pub(crate) fn check_invariants(&self) {
        let mut size_bytes = 0;
        for (partition, committed) in self.stable() {
            size_bytes += size::offset(partition, committed);
        }
        for (partition, pending) in &self.pending {
            let producers = BTreeSet::from_iter(pending.iter().map(|(producer, _)| producer));
            debug_assert!(
                !pending.is_empty(),
                "{partition:?} has an empty list of pending offsets"
            );
            debug_assert_eq!(
                producers.len(),
                pending.len(),
                "a producer has two offsets for {partition:?}"
            );
            for (_, stored) in pending {
                size_bytes += size::offset(partition, &stored.committed);
            }
        }
        debug_assert_eq!(self.size_bytes, size_bytes, "the size differs from the offsets' sum");
    }

    fn remove_pending(&mut self, partition: &NamedPartition) -> bool {
        let Some(removed) = self.pending.remove(partition) else { return false };
        for (_, stored) in removed {
            self.size_bytes -= size::offset(partition, &stored.committed);
        }
        true
    }
}

/// Makes `stored` the partition's committed offset. Returns the size of the offset that it
/// replaces.
fn make_stable(
    stable: &mut BTreeMap<NamedPartition, StableOffset>,
    partition: NamedPartition,
    stored: StoredOffset,
) -> usize {
    let position = |offset: &StoredOffset| (offset.committed.topic_id, offset.committed.offset);
    let replaced = stable.get(&partition);
    let replaced_bytes = replaced.map_or(0, |old| size::offset(&partition, &old.stored.committed));
    let unchanged = replaced.filter(|old| position(&old.stored) == position(&stored));
    let unchanged_since =
        unchanged.map_or(stored.committed.commit_timestamp, |old| old.unchanged_since);
    stable.insert(partition, StableOffset { stored, unchanged_since });
    replaced_bytes
}

impl OffsetAndMetadata {
    /// Whether the offset's topic has been deleted. The offset must not be mistaken for one of a
    /// later topic of the same name.
    ///
    /// The cluster eventually forgets a deletion, so a different topic under the same name also
    /// proves one.
    pub(crate) fn is_orphaned(&self, (name, _): &NamedPartition, state: &ClusterState) -> bool {
        match (self.topic_id, state.topic_by_name(name)) {
            (Some(id), Some(topic)) => topic.id != id,
            (Some(id), None) => state.is_topic_deleted(id),
            (None, topic) => topic.is_none(),
        }
    }
}
