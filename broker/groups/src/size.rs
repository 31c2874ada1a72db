//! Estimates of the memory that groups take, which count against the broker's budget.
//!
//! The constants include the allocator's overhead and the unused slots of B-tree nodes.

use std::collections::BTreeSet;

use crate::{ClientInfo, MemberMetadata, NamedPartition, OffsetAndMetadata, Protocol};

/// A group's entry and its timer, and the first node of its offsets.
const GROUP_BYTES: usize = 2560;
const OFFSET_BYTES: usize = 320;
/// Metadata counts in steps, so that a commit whose metadata is a little longer needs no more.
const METADATA_STEP_BYTES: usize = 64;
/// The first node of a group's members.
pub(crate) const MEMBERS_BYTES: usize = 4096;
const CLASSIC_MEMBER_BYTES: usize = 768;
/// A member of a KIP-848 group has several sets of its own.
const CONSUMER_MEMBER_BYTES: usize = 2560;
/// One entry in a set of partitions.
pub(crate) const PARTITION_BYTES: usize = 96;
/// What a string or a buffer in a collection takes besides its content.
pub(crate) const ITEM_BYTES: usize = 64;

/// What the broker's budget for group state allows at the moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryHeadroom {
    /// New groups are rejected first, so that the existing ones can still grow.
    pub admits_new: bool,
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
    let metadata_bytes = committed.metadata.len().max(1).next_multiple_of(METADATA_STEP_BYTES);
    OFFSET_BYTES + topic.len() + metadata_bytes
}

/// Without its id and its assignment.
pub(crate) fn classic_member(
    instance: Option<&str>,
    client: &ClientInfo,
    protocols: &[Protocol],
) -> usize {
    CLASSIC_MEMBER_BYTES + identity(instance, client) + self::protocols(protocols)
}

/// Without its partitions.
pub(crate) fn consumer_member(id: &str, profile: &MemberMetadata) -> usize {
    let MemberMetadata {
        instance_id: instance,
        rack,
        client,
        topics,
        regex,
        assignor,
        classic,
        ..
    } = profile;
    let names_bytes: usize = [rack, assignor].into_iter().flatten().map(String::len).sum();
    CONSUMER_MEMBER_BYTES
        + id.len()
        + identity(instance.as_deref(), client)
        + names_bytes
        + self::topics(topics)
        + 2 * regex.len()
        + classic.as_ref().map_or(0, |(_, offered)| protocols(offered))
}

fn topics(names: &BTreeSet<String>) -> usize {
    names.iter().map(|name| ITEM_BYTES + name.len()).sum()
}

fn identity(instance: Option<&str>, client: &ClientInfo) -> usize {
    instance.map_or(0, str::len) + client.id.len() + client.host.len()
}

fn protocols(offered: &[Protocol]) -> usize {
    2 * ITEM_BYTES * offered.len() + Protocol::size_bytes(offered)
}
