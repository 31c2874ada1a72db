//! The records of `__consumer_offsets`, in formats of Kafka's, which lag monitors read.

mod bytes;
mod read;

use ::bytes::{BufMut, Bytes};
use millrace_ids::{MetadataSequence, PartitionId, Timestamp};
use millrace_metadata::{ClusterState, FormatLevel};

pub(crate) use self::bytes::{Malformed, Reader, Writer};
pub(crate) use read::*;

use crate::consumer::Holding;
use crate::offsets::StoredOffset;
use crate::{ClientInfo, MemberMetadata, Partitions};

/// The fields that tell which truncations an offset or a generation comes after. They follow
/// Kafka's fields, where other readers do not look. A record without them precedes all truncations.
const TRUNCATION_FIELDS_LEVEL: FormatLevel = FormatLevel::V2;

/// Why a stored record cannot be read. Its partition must then not be served.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RecordError {
    #[error("the record is of kind {0}, which this release does not know")]
    UnknownKind(i16),
    #[error("the record's value has version {0}, which this release does not know")]
    UnknownVersion(i16),
    #[error("the record is malformed")]
    Malformed,
}

impl From<Malformed> for RecordError {
    fn from(_: Malformed) -> RecordError {
        RecordError::Malformed
    }
}

/// A record to append. Without a value it is a tombstone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CoordinatorRecord {
    pub key: Vec<u8>,
    pub value: Option<Vec<u8>>,
}

/// What a record is about, within its group.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Key<'a> {
    Offset(&'a str, i32),
    Classic,
    Epoch,
    Profile(&'a str),
    AssignmentEpoch,
    Target(&'a str),
    Holding(&'a str),
}

#[derive(Debug)]
pub(crate) enum Value<'a> {
    Offset(&'a StoredOffset),
    Classic(StoredClassic),
    Epoch(StoredEpoch),
    Profile(&'a MemberMetadata),
    AssignmentEpoch(i32),
    Target(&'a Partitions),
    Holding(&'a Holding),
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct StoredEpoch {
    pub(crate) epoch: i32,
    pub(crate) topics_hash: i64,
    pub(crate) assigned_at: MetadataSequence,
}

#[derive(Debug)]
pub(crate) struct StoredClassic {
    pub(crate) protocol_type: String,
    pub(crate) generation: i32,
    pub(crate) protocol: Option<String>,
    pub(crate) leader: Option<String>,
    pub(crate) since: Timestamp,
    pub(crate) members: Vec<StoredMember>,
    pub(crate) assigned_at: MetadataSequence,
}

#[derive(Debug)]
pub(crate) struct StoredMember {
    pub(crate) id: String,
    pub(crate) instance: Option<String>,
    pub(crate) client: ClientInfo,
    pub(crate) rebalance_timeout: std::time::Duration,
    pub(crate) session_timeout: std::time::Duration,
    pub(crate) metadata: Bytes,
    pub(crate) assignment: Bytes,
}

impl Key<'_> {
    /// The format level that a cluster needs before it may store a record of this kind.
    pub(crate) fn min_level(self) -> FormatLevel {
        match self {
            Key::Offset(..)
            | Key::Classic
            | Key::Epoch
            | Key::Profile(_)
            | Key::AssignmentEpoch
            | Key::Target(_)
            | Key::Holding(_) => FormatLevel::V1,
        }
    }

    pub(crate) fn encode(self, group: &str) -> Vec<u8> {
        let (kind, name) = match self {
            Key::Offset(topic, _) => (1, Some(topic)),
            Key::Classic => (2, None),
            Key::Epoch => (3, None),
            Key::Profile(member) => (5, Some(member)),
            Key::AssignmentEpoch => (6, None),
            Key::Target(member) => (7, Some(member)),
            Key::Holding(member) => (8, Some(member)),
        };
        let mut writer = Writer::new(kind, false);
        [group].into_iter().chain(name).for_each(|text| writer.text(text));
        if let Key::Offset(_, index) = self {
            writer.out.put_i32(index);
        }
        writer.out
    }
}

impl Value<'_> {
    pub(crate) fn encode(&self, state: &ClusterState) -> Vec<u8> {
        let mut out = self.encode_kafka_fields();
        if state.truncations().is_empty() || !state.format_level().allows(TRUNCATION_FIELDS_LEVEL) {
            return out;
        }
        match self {
            Value::Offset(StoredOffset { committed, truncation_epoch: Some(epoch) }) => {
                // The topic's id comes first. Zero is no topic's id.
                if committed.expire_timestamp.is_some() || committed.topic_id.is_none() {
                    out.put_u128(committed.topic_id.map_or(0, |topic| topic.0));
                }
                out.put_i32(epoch.0);
            }
            Value::Classic(StoredClassic { assigned_at, .. })
            | Value::Epoch(StoredEpoch { assigned_at, .. }) => out.put_u64(assigned_at.0),
            _ => {}
        }
        out
    }

    fn encode_kafka_fields(&self) -> Vec<u8> {
        let mut writer = Writer::new(0, true);
        match self {
            Value::Offset(stored) => return offset(stored),
            Value::Classic(group) => return classic(group),
            Value::Epoch(StoredEpoch { epoch, topics_hash, .. }) => {
                writer.out.put_i32(*epoch);
                writer.end_struct_with(|field| field.out.put_i64(*topics_hash));
                return writer.out;
            }
            Value::Profile(it) => return profile(writer, it),
            Value::AssignmentEpoch(epoch) => writer.out.put_i32(*epoch),
            Value::Target(target) => partitions(&mut writer, target),
            Value::Holding(holding) => {
                writer.out.put_i32(holding.epoch);
                writer.out.put_i32(holding.previous_epoch);
                writer.out.put_u8(holding.progress as u8);
                partitions(&mut writer, &holding.assigned);
                partitions(&mut writer, &holding.revoking);
            }
        }
        writer.end_struct();
        writer.out
    }
}

/// Only version 1 has a time of expiry. Version 4 has a field for the topic's id, but Burrow 1.2 reads
/// only up to version 3. So the id follows a value of that version, where other readers do not look.
fn offset(StoredOffset { committed, .. }: &StoredOffset) -> Vec<u8> {
    let mut writer = Writer::new(if committed.expire_timestamp.is_some() { 1 } else { 3 }, false);
    writer.out.put_i64(committed.offset);
    if committed.expire_timestamp.is_none() {
        writer.out.put_i32(committed.leader_epoch);
    }
    writer.text(&committed.metadata);
    writer.out.put_i64(committed.commit_timestamp.0);
    match (committed.expire_timestamp, committed.topic_id) {
        (Some(expires), _) => writer.out.put_i64(expires.0),
        (None, Some(topic)) => writer.out.put_u128(topic.0),
        (None, None) => {}
    }
    writer.out
}

fn classic(group: &StoredClassic) -> Vec<u8> {
    let mut writer = Writer::new(3, false);
    writer.text(&group.protocol_type);
    writer.out.put_i32(group.generation);
    writer.nullable_text(group.protocol.as_deref());
    writer.nullable_text(group.leader.as_deref());
    writer.out.put_i64(group.since.0);
    writer.array(&group.members, |writer, member| {
        writer.text(&member.id);
        writer.nullable_text(member.instance.as_deref());
        writer.text(&member.client.id);
        writer.text(&member.client.host);
        writer.millis(member.rebalance_timeout);
        writer.millis(member.session_timeout);
        writer.bytes(&member.metadata);
        writer.bytes(&member.assignment);
    });
    writer.out
}

fn profile(mut writer: Writer, profile: &MemberMetadata) -> Vec<u8> {
    writer.nullable_text(profile.instance_id.as_deref());
    writer.nullable_text(profile.rack.as_deref());
    writer.text(&profile.client.id);
    writer.text(&profile.client.host);
    writer.array(&profile.topics, |writer, topic| writer.text(topic));
    writer.text(&profile.regex);
    writer.millis(profile.rebalance_timeout);
    writer.nullable_text(profile.assignor.as_deref());
    match &profile.classic {
        None => writer.end_struct(),
        Some((session_timeout, protocols)) => writer.end_struct_with(|field| {
            field.out.put_u8(1); // Not null.
            field.millis(*session_timeout);
            field.array(protocols, |field, protocol| {
                field.text(&protocol.name);
                field.bytes(&protocol.metadata);
                field.end_struct();
            });
            field.end_struct();
        }),
    }
    writer.out
}

fn partitions(writer: &mut Writer, partitions: &Partitions) {
    let all = Vec::from_iter(partitions.iter().copied());
    let topics: Vec<&[PartitionId]> = all.chunk_by(|a, b| a.topic == b.topic).collect();
    writer.array(topics, |writer, of_topic| {
        writer.out.put_u128(of_topic[0].topic.0);
        writer.array(of_topic, |writer, partition| writer.out.put_i32(partition.index));
        writer.end_struct();
    });
}
