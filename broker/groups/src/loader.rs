//! Loads a group coordinator from the records of its partition.
//!
//! Only the last record of each key counts, and the order of different keys does not matter,
//! because compaction preserves no more than that.

use std::collections::{BTreeMap, BTreeSet};

use millrace_ids::Timestamp;

use crate::classic::ClassicGroup;
use crate::consumer::ConsumerGroup;
use crate::group::{Group, Membership};
use crate::offsets::Offsets;
use crate::reconciliation::CurrentAssignment;
use crate::record::{self, Key, StoredClassicGroup, StoredEpoch};
use crate::{GroupContext, GroupCoordinator, MemberMetadata, Partitions, RecordError};

#[derive(Debug, Default)]
pub struct GroupLoader {
    /// The last record of each key, by group id.
    groups: BTreeMap<String, GroupRecords>,
    /// The groups that each producer id has written offsets to in its open transaction.
    transactions: BTreeMap<i64, BTreeSet<String>>,
}

/// The last records of one group.
#[derive(Debug, Default)]
struct GroupRecords {
    offsets: Offsets,
    classic: Option<StoredClassicGroup>,
    /// The group epoch of a consumer group, with the timestamp of its record.
    epoch: Option<(StoredEpoch, Timestamp)>,
    assignment_epoch: Option<StoredEpoch>,
    member_metadata: BTreeMap<String, MemberMetadata>,
    target_assignments: BTreeMap<String, Partitions>,
    current_assignments: BTreeMap<String, CurrentAssignment>,
}

impl GroupLoader {
    /// Loads one record. `producer` is set if the record is part of a transaction. After an error
    /// the broker must not serve the partition, because its groups would lack the content of the
    /// record.
    pub fn replay(
        &mut self,
        key: &[u8],
        value: Option<&[u8]>,
        timestamp: Timestamp,
        producer: Option<i64>,
    ) -> Result<(), RecordError> {
        let (id, key) = record::read_key(key)?;
        let group = self.groups.entry(id.to_owned()).or_default();
        match key {
            Key::Offset(topic, index) => {
                let partition = (topic.to_owned(), index);
                match value.map(record::read_offset).transpose()? {
                    Some(stored) => group.offsets.put(partition, stored, producer),
                    None => _ = group.offsets.remove(&partition),
                }
                if let Some(producer) = producer {
                    self.transactions.entry(producer).or_default().insert(id.to_owned());
                }
            }
            Key::ClassicGroup => {
                group.classic = value.map(record::read_classic_group).transpose()?
            }
            Key::GroupEpoch => {
                let epoch = value.map(record::read_epoch).transpose()?;
                group.epoch = epoch.map(|epoch| (epoch, timestamp));
            }
            Key::AssignmentEpoch => {
                group.assignment_epoch = value.map(record::read_epoch).transpose()?
            }
            Key::MemberMetadata(member) => insert_or_remove(
                &mut group.member_metadata,
                member.to_owned(),
                value.map(record::read_member_metadata),
            )?,
            Key::TargetAssignment(member) => insert_or_remove(
                &mut group.target_assignments,
                member.to_owned(),
                value.map(record::read_target_assignment),
            )?,
            Key::CurrentAssignment(member) => insert_or_remove(
                &mut group.current_assignments,
                member.to_owned(),
                value.map(record::read_current_assignment),
            )?,
        }
        // Deleted groups must not accumulate in memory while an uncompacted log is read.
        if group.is_empty() {
            self.groups.remove(id);
        }
        Ok(())
    }

    /// Loads a transaction marker.
    pub fn replay_marker(&mut self, producer: i64, is_commit: bool) {
        for id in self.transactions.remove(&producer).unwrap_or_default() {
            self.groups.entry(id).or_default().offsets.end_transaction(producer, is_commit);
        }
    }

    /// Aborts the pending offsets of each producer that has no open transaction in the log. The
    /// marker of such a producer was in a lost range, and no other marker will be written.
    pub fn abort_unless_open(&mut self, is_open: impl Fn(i64) -> bool) {
        let ended = self.transactions.keys().copied().filter(|&producer| !is_open(producer));
        for producer in Vec::from_iter(ended) {
            self.replay_marker(producer, false);
        }
    }

    /// Builds the group coordinator. It keeps everything that was stored, even if that exceeds the
    /// memory budget.
    pub fn finish<W>(self, context: GroupContext<'_>) -> GroupCoordinator<W> {
        let groups = self
            .groups
            .into_iter()
            .filter_map(|(id, stored)| Some((id, stored.into_group(&context)?)));
        GroupCoordinator::new(groups.collect(), self.transactions, context)
    }
}

impl GroupRecords {
    /// Returns `None` if the records do not amount to a group.
    fn into_group<W>(mut self, context: &GroupContext<'_>) -> Option<Group<W>> {
        let membership = match (self.epoch, self.classic) {
            (Some((epoch, timestamp)), _) => {
                let members = self.member_metadata.into_iter().map(|(id, metadata)| {
                    let current = self.current_assignments.remove(&id).unwrap_or_default();
                    let target = self.target_assignments.remove(&id).unwrap_or_default();
                    (id, metadata, current, target)
                });
                let assignment_epoch = self.assignment_epoch.unwrap_or_default().epoch;
                let mut consumer =
                    ConsumerGroup::restore(epoch, assignment_epoch, members, context);
                if consumer.is_empty() {
                    consumer.emptied_at = Some(timestamp);
                }
                Membership::Consumer(consumer)
            }
            (None, Some(classic)) => {
                Membership::Classic(ClassicGroup::restore(classic, context.now))
            }
            (None, None) if self.offsets.is_empty() => return None,
            // A group that has only ever committed offsets has no record of its own.
            (None, None) => Membership::Classic(ClassicGroup::new(Timestamp(0))),
        };
        let mut group = Group::new(membership);
        group.offsets = self.offsets;
        Some(group)
    }

    fn is_empty(&self) -> bool {
        self.offsets.is_empty()
            && self.classic.is_none()
            && self.epoch.is_none()
            && self.assignment_epoch.is_none()
            && self.member_metadata.is_empty()
            && self.target_assignments.is_empty()
            && self.current_assignments.is_empty()
    }
}

/// Inserts a decoded value, or removes the key if its record is a tombstone.
fn insert_or_remove<K: Ord, V>(
    map: &mut BTreeMap<K, V>,
    key: K,
    value: Option<Result<V, RecordError>>,
) -> Result<(), RecordError> {
    match value.transpose()? {
        Some(value) => map.insert(key, value),
        None => map.remove(&key),
    };
    Ok(())
}
