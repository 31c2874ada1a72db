//! The keys of the objects in a partition's directory.

use millrace_backup::keys::{manifest_name, partition_directory};
use millrace_ids::{LeaderEpoch, Offset, PartitionId};

use crate::proto;

/// Names an immutable object. No name is ever used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ObjectId {
    pub base_offset: Offset,
    /// The object was written in this generation, by the leader of this epoch.
    pub generation: u64,
    pub leader_epoch: LeaderEpoch,
    pub suffix: u64,
    pub kind: ObjectKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ObjectKind {
    Segment,
    /// A page holds older entries of a manifest, none of which is a page itself.
    Page,
}

impl ObjectId {
    pub fn key(self, partition: PartitionId) -> String {
        let ObjectId { base_offset, generation, leader_epoch, suffix, kind } = self;
        let extension = match kind {
            ObjectKind::Segment => "segment",
            ObjectKind::Page => "page",
        };
        let directory = partition_directory(partition);
        format!(
            "{directory}/{base_offset:020}-{generation}-{leader_epoch}-{suffix:016x}.{extension}"
        )
    }

    /// Returns `None` unless Millrace has written this key for this partition.
    pub fn parse(partition: PartitionId, key: &str) -> Option<ObjectId> {
        let (name, extension) = key.rsplit_once('/')?.1.split_once('.')?;
        let mut parts = name.split('-');
        let id = ObjectId {
            base_offset: Offset(parts.next()?.parse().ok()?),
            generation: parts.next()?.parse().ok()?,
            leader_epoch: LeaderEpoch(parts.next()?.parse().ok()?),
            suffix: u64::from_str_radix(parts.next()?, 16).ok()?,
            kind: if extension == "page" { ObjectKind::Page } else { ObjectKind::Segment },
        };
        (id.key(partition) == key).then_some(id)
    }
}

pub fn manifest_key(partition: PartitionId, generation: u64) -> String {
    format!("{}/{}", partition_directory(partition), manifest_name(generation))
}

/// Returns the generation of a manifest's key, or `None` for any other key.
pub fn manifest_generation(partition: PartitionId, key: &str) -> Option<u64> {
    let generation = key.rsplit_once('-')?.1.parse().ok()?;
    (manifest_key(partition, generation) == key).then_some(generation)
}

impl From<ObjectId> for proto::ObjectId {
    fn from(id: ObjectId) -> Self {
        Self {
            base_offset: id.base_offset.0,
            generation: id.generation,
            leader_epoch: id.leader_epoch.0,
            suffix: id.suffix,
            is_page: id.kind == ObjectKind::Page,
        }
    }
}

impl From<proto::ObjectId> for ObjectId {
    fn from(id: proto::ObjectId) -> Self {
        Self {
            base_offset: Offset(id.base_offset),
            generation: id.generation,
            leader_epoch: LeaderEpoch(id.leader_epoch),
            suffix: id.suffix,
            kind: if id.is_page { ObjectKind::Page } else { ObjectKind::Segment },
        }
    }
}
