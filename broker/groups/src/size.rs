//! Estimates of the memory that groups use, which counts against the broker's budget.
//!
//! The constants include the allocator's overhead and the unused slots of B-tree nodes.

use std::collections::BTreeSet;

use crate::{ClientInfo, MemberMetadata, NamedPartition, OffsetAndMetadata, Protocol};

/// The size of a group's entry, its timer, and the first B-tree node of its offsets.
const GROUP_BYTES: usize = 2560;
const OFFSET_BYTES: usize = 320;
/// An offset's metadata is rounded up to a multiple of this, so that a commit with slightly longer
/// metadata needs no more memory.
const METADATA_GRANULARITY_BYTES: usize = 64;
/// The size of the first B-tree node of a group's members.
pub(crate) const MEMBERS_BYTES: usize = 4096;
const CLASSIC_MEMBER_BYTES: usize = 768;
/// A member of a consumer group is larger than a classic one, because it has several sets of its
/// own.
const CONSUMER_MEMBER_BYTES: usize = 2560;
/// The size of one entry in a set of partitions.
pub(crate) const PARTITION_BYTES: usize = 96;
/// The overhead of a string or a buffer in a collection, without its content.
pub(crate) const ITEM_BYTES: usize = 64;

/// What the broker's memory budget for group state currently allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryHeadroom {
    /// Whether new groups are admitted. They are rejected first, so that the existing groups can
    /// still grow.
    pub admits_new: bool,
    /// The unused part of the budget.
    pub free_bytes: usize,
}

impl MemoryHeadroom {
    pub const UNLIMITED: MemoryHeadroom =
        MemoryHeadroom { admits_new: true, free_bytes: usize::MAX };
}

pub(crate) fn group(id: &str) -> usize {
    GROUP_BYTES + 2 * id.len()
}

pub(crate) fn offset((topic, _): &NamedPartition, committed: &OffsetAndMetadata) -> usize {
    let metadata_bytes =
        committed.metadata.len().max(1).next_multiple_of(METADATA_GRANULARITY_BYTES);
    OFFSET_BYTES + topic.len() + metadata_bytes
}

/// Returns the size of a member of a classic group, without its id and its assignment.
pub(crate) fn classic_member(
    instance_id: Option<&str>,
    client: &ClientInfo,
    protocols: &[Protocol],
) -> usize {
    CLASSIC_MEMBER_BYTES + identity(instance_id, client) + self::protocols(protocols)
}

/// Returns the size of a member of a consumer group, without its partitions.
pub(crate) fn consumer_member(id: &str, metadata: &MemberMetadata) -> usize {
    let MemberMetadata { instance_id, rack, client, topics, regex, assignor, classic, .. } =
        metadata;
    let names_bytes: usize = [rack, assignor].into_iter().flatten().map(String::len).sum();
    CONSUMER_MEMBER_BYTES
        + id.len()
        + identity(instance_id.as_deref(), client)
        + names_bytes
        + self::topics(topics)
        + 2 * regex.len()
        + classic.as_ref().map_or(0, |(_, offered)| protocols(offered))
}

fn topics(names: &BTreeSet<String>) -> usize {
    names.iter().map(|name| ITEM_BYTES + name.len()).sum()
}

fn identity(instance_id: Option<&str>, client: &ClientInfo) -> usize {
    instance_id.map_or(0, str::len) + client.id.len() + client.host.len()
}

fn protocols(offered: &[Protocol]) -> usize {
    2 * ITEM_BYTES * offered.len() + Protocol::size_bytes(offered)
}
