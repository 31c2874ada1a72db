//! The keys of the objects in a bucket, apart from remote segments and the pages of manifests.

use millrace_ids::{PartitionId, TopicId};
use millrace_metadata::object_storage::BackupObjectId;

pub const OWNER: &str = "owner";
/// The coordinator tests conditional writes on this object, and then deletes it.
pub const PROBE: &str = "probe";
pub const BACKUPS: &str = "backups";
pub const TOPICS: &str = "topics";

pub fn catalog(generation: u64, id: BackupObjectId) -> String {
    in_backups(generation, id, "catalog")
}

pub fn metadata(generation: u64, id: BackupObjectId) -> String {
    in_backups(generation, id, "metadata")
}

pub fn backup_object(generation: u64, id: BackupObjectId) -> String {
    in_backups(generation, id, "records")
}

fn in_backups(generation: u64, id: BackupObjectId, extension: &str) -> String {
    let BackupObjectId { round, suffix } = id;
    format!("{BACKUPS}/{generation}-{round:010}-{suffix:016x}.{extension}")
}

/// Returns the generation and the round that wrote an object, or `None` if Millrace did not write it.
pub fn generation_and_round(key: &str) -> Option<(u64, u64)> {
    parse(key).map(|(generation, id)| (generation, id.round))
}

/// Returns the generation and the id of a catalog, or `None` for any other key.
pub fn parse_catalog(key: &str) -> Option<(u64, BackupObjectId)> {
    parse(key).filter(|&(generation, id)| catalog(generation, id) == key)
}

fn parse(key: &str) -> Option<(u64, BackupObjectId)> {
    let (name, extension) = key.strip_prefix(BACKUPS)?.strip_prefix('/')?.split_once('.')?;
    let mut parts = name.split('-');
    let (generation, round) = (parts.next()?.parse().ok()?, parts.next()?.parse().ok()?);
    let id = BackupObjectId { round, suffix: u64::from_str_radix(parts.next()?, 16).ok()? };
    let is_ours = ["catalog", "metadata", "records"].contains(&extension)
        && in_backups(generation, id, extension) == key;
    is_ours.then_some((generation, id))
}

pub fn topic_directory(topic: TopicId) -> String {
    format!("{TOPICS}/{topic}")
}

pub fn partition_directory(partition: PartitionId) -> String {
    format!("{}/{}", topic_directory(partition.topic), partition.index)
}

/// Returns the name of a generation's manifest within a partition's directory.
pub fn manifest_name(generation: u64) -> String {
    format!("manifest-{generation}")
}
