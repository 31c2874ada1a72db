//! Building a shard from its partition's records.
//!
//! Only each key's last record counts, and in no order: compaction leaves no more than that.

use std::collections::{BTreeMap, BTreeSet};

use millrace_ids::Timestamp;

use crate::classic::Classic;
use crate::consumer::{Consumer, Holding};
use crate::group::{Group, Members};
use crate::offsets::Offsets;
use crate::record::{self, Key, StoredClassic, StoredEpoch};
use crate::{GroupContext, GroupCoordinator, MemberMetadata, Partitions, RecordError};

#[derive(Debug, Default)]
pub struct GroupLoader {
    groups: BTreeMap<String, Stored>,
    transactions: BTreeMap<i64, BTreeSet<String>>,
}

#[derive(Debug, Default)]
struct Stored {
    offsets: Offsets,
    classic: Option<StoredClassic>,
    /// With the time of its record.
    epoch: Option<(StoredEpoch, Timestamp)>,
    assignment_epoch: Option<StoredEpoch>,
    profiles: BTreeMap<String, MemberMetadata>,
    targets: BTreeMap<String, Partitions>,
    holdings: BTreeMap<String, Holding>,
}

impl GroupLoader {
    /// A record in a transaction has a `producer`. After an error the partition must not be served:
    /// its groups would lack whatever the record said.
    pub fn replay(
        &mut self,
        key: &[u8],
        value: Option<&[u8]>,
        at: Timestamp,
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
            Key::Classic => group.classic = value.map(record::read_classic).transpose()?,
            Key::Epoch => group.epoch = value.map(record::read_epoch).transpose()?.zip(Some(at)),
            Key::AssignmentEpoch => {
                group.assignment_epoch = value.map(record::read_epoch).transpose()?
            }
            Key::Profile(member) => {
                put(&mut group.profiles, member.to_owned(), value.map(record::read_profile))?
            }
            Key::Target(member) => {
                put(&mut group.targets, member.to_owned(), value.map(record::read_target))?
            }
            Key::Holding(member) => {
                put(&mut group.holdings, member.to_owned(), value.map(record::read_holding))?
            }
        }
        // Deleted groups must not add up while a log that is not compacted yet is read.
        if group.is_empty() {
            self.groups.remove(id);
        }
        Ok(())
    }

    pub fn replay_marker(&mut self, producer: i64, commits: bool) {
        for id in self.transactions.remove(&producer).unwrap_or_default() {
            self.groups.entry(id).or_default().offsets.end_transaction(producer, commits);
        }
    }

    /// Drops the pending offsets of each producer for which the log has no transaction open. Its
    /// marker was in a range that is lost, and no other will come.
    pub fn abort_unless_open(&mut self, is_open: impl Fn(i64) -> bool) {
        let ended = self.transactions.keys().copied().filter(|&producer| !is_open(producer));
        for producer in Vec::from_iter(ended) {
            self.replay_marker(producer, false);
        }
    }

    /// Keeps all that was stored, whatever the budget.
    pub fn finish<W>(self, around: GroupContext<'_>) -> GroupCoordinator<W> {
        let groups = self.groups.into_iter().filter_map(|(id, mut stored)| {
            let members = match (stored.epoch, stored.classic) {
                (Some((epoch, at)), _) => {
                    let members = stored.profiles.into_iter().map(|(id, profile)| {
                        let holding = stored.holdings.remove(&id).unwrap_or_default();
                        let target = stored.targets.remove(&id).unwrap_or_default();
                        (id, profile, holding, target)
                    });
                    let assignment_epoch = stored.assignment_epoch.unwrap_or_default().epoch;
                    let mut consumer = Consumer::restore(epoch, assignment_epoch, members, &around);
                    consumer.emptied_at = consumer.is_empty().then_some(at);
                    Members::Consumer(consumer)
                }
                (None, Some(classic)) => Members::Classic(Classic::restore(classic, around.now)),
                (None, None) if stored.offsets.is_empty() => return None,
                (None, None) => Members::Classic(Classic::new(Timestamp(0))),
            };
            let mut group = Group::new(members);
            group.offsets = stored.offsets;
            Some((id, group))
        });
        GroupCoordinator::of(groups.collect(), self.transactions, around)
    }
}

impl Stored {
    fn is_empty(&self) -> bool {
        self.offsets.is_empty()
            && self.classic.is_none()
            && self.epoch.is_none()
            && self.assignment_epoch.is_none()
            && self.profiles.is_empty()
            && self.targets.is_empty()
            && self.holdings.is_empty()
    }
}

fn put<K: Ord, V>(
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
