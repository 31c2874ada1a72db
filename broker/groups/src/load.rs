//! Building a shard from its partition's records.
//!
//! Only each key's last record counts, and in no order: compaction leaves no more than that.

use std::collections::{BTreeMap, BTreeSet};

use millrace_cluster::Timestamp;

use crate::classic::Classic;
use crate::consumer::{Consumer, Holding};
use crate::group::{Group, Members};
use crate::offsets::Offsets;
use crate::record::{self, Key, StoredClassic};
use crate::{Malformed, Partitions, Profile, Shard, Surroundings};

#[derive(Debug, Default)]
pub struct Loader {
    groups: BTreeMap<String, Stored>,
    transactions: BTreeMap<i64, BTreeSet<String>>,
}

#[derive(Debug, Default)]
struct Stored {
    offsets: Offsets,
    classic: Option<StoredClassic>,
    /// With the time of its record.
    epoch: Option<((i32, i64), Timestamp)>,
    assignment_epoch: Option<(i32, i64)>,
    profiles: BTreeMap<String, Profile>,
    targets: BTreeMap<String, Partitions>,
    holdings: BTreeMap<String, Holding>,
}

impl Loader {
    /// A record that is refused changes nothing. One in a transaction has a `producer`.
    pub fn replay(
        &mut self,
        key: &[u8],
        value: Option<&[u8]>,
        at: Timestamp,
        producer: Option<i64>,
    ) -> Result<(), Malformed> {
        let Some((id, key)) = record::read_key(key)? else { return Ok(()) };
        let group = self.groups.entry(id.to_owned()).or_default();
        match key {
            Key::Offset(topic, index) => {
                group.offsets.put(
                    (topic.to_owned(), index),
                    value.map(record::read_offset).transpose()?,
                    producer,
                );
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
        Ok(())
    }

    pub fn replay_marker(&mut self, producer: i64, commits: bool) {
        for id in self.transactions.remove(&producer).unwrap_or_default() {
            self.groups.entry(id).or_default().offsets.end_transaction(producer, commits);
        }
    }

    pub fn finish<W>(self, around: Surroundings<'_>) -> Shard<W> {
        let groups = self.groups.into_iter().filter_map(|(id, mut stored)| {
            let members = match (stored.epoch, stored.classic) {
                (Some((epoch, at)), _) => {
                    let members = stored.profiles.into_iter().map(|(id, profile)| {
                        let holding = stored.holdings.remove(&id).unwrap_or_default();
                        let target = stored.targets.remove(&id).unwrap_or_default();
                        (id, profile, holding, target)
                    });
                    let assignment_epoch = stored.assignment_epoch.unwrap_or_default().0;
                    let mut consumer = Consumer::restore(epoch, assignment_epoch, members, &around);
                    consumer.emptied_at = consumer.is_empty().then_some(at);
                    Members::Consumer(consumer)
                }
                (None, Some(classic)) => Members::Classic(Classic::restore(classic, around.now)),
                (None, None) if stored.offsets.is_empty() => return None,
                (None, None) => Members::Classic(Classic::new(Timestamp(0))),
            };
            Some((id, Group { offsets: stored.offsets, ..Group::new(members) }))
        });
        Shard::of(groups.collect(), self.transactions, around)
    }
}

fn put<K: Ord, V>(
    map: &mut BTreeMap<K, V>,
    key: K,
    value: Option<Result<V, Malformed>>,
) -> Result<(), Malformed> {
    match value.transpose()? {
        Some(value) => map.insert(key, value),
        None => map.remove(&key),
    };
    Ok(())
}
