//! Encodes the keys and values of the records of `__consumer_offsets`.

use bytes::BufMut;
use millrace_ids::PartitionId;
use millrace_metadata::{ClusterState, FormatLevel};

use super::{Key, StoredClassicGroup, StoredEpoch, StoredOffset, Value, Writer};
use crate::reconciliation::CurrentAssignment;
use crate::{MemberMetadata, Partitions};

/// The format level of the fields that say which truncations an offset or a generation comes after.
/// These fields follow Kafka's fields, where other readers ignore them. A record without them
/// precedes all truncations.
const TRUNCATION_FIELDS_LEVEL: FormatLevel = FormatLevel::V2;

/// The format level of the epochs since which a member has owned its partitions (KIP-1251).
const ASSIGNMENT_EPOCHS_LEVEL: FormatLevel = FormatLevel::V2;

impl Key<'_> {
    pub(crate) fn encode(self, group: &str) -> Vec<u8> {
        let (kind, name) = match self {
            Key::Offset(topic, _) => (1, Some(topic)),
            Key::ClassicGroup => (2, None),
            Key::GroupEpoch => (3, None),
            Key::MemberMetadata(member) => (5, Some(member)),
            Key::AssignmentEpoch => (6, None),
            Key::TargetAssignment(member) => (7, Some(member)),
            Key::CurrentAssignment(member) => (8, Some(member)),
        };
        let mut writer = Writer::new(kind, false);
        writer.text(group);
        if let Some(name) = name {
            writer.text(name);
        }
        if let Key::Offset(_, index) = self {
            writer.out.put_i32(index);
        }
        writer.out
    }
}

impl Value<'_> {
    pub(crate) fn encode(&self, state: &ClusterState) -> Vec<u8> {
        let mut out = self.encode_kafka_fields(state.format_level());
        if state.truncations().is_empty() || !state.format_level().allows(TRUNCATION_FIELDS_LEVEL) {
            return out;
        }
        match self {
            Value::Offset(StoredOffset { committed, truncation_epoch: Some(epoch) }) => {
                // The topic id precedes the epoch, so write it unless `encode_offset` has. Zero
                // stands for no topic id.
                if committed.expire_timestamp.is_some() || committed.topic_id.is_none() {
                    out.put_u128(committed.topic_id.map_or(0, |topic| topic.0));
                }
                out.put_i32(epoch.0);
            }
            Value::ClassicGroup(StoredClassicGroup { assigned_at, .. })
            | Value::GroupEpoch(StoredEpoch { assigned_at, .. }) => out.put_u64(assigned_at.0),
            _ => {}
        }
        out
    }

    fn encode_kafka_fields(&self, level: FormatLevel) -> Vec<u8> {
        let mut writer = Writer::new(0, true);
        match self {
            Value::Offset(stored) => return encode_offset(stored),
            Value::ClassicGroup(group) => return encode_classic_group(group),
            Value::GroupEpoch(StoredEpoch { epoch, topics_hash, .. }) => {
                writer.out.put_i32(*epoch);
                writer.end_struct_with(|field| field.out.put_i64(*topics_hash));
                return writer.out;
            }
            Value::MemberMetadata(metadata) => return encode_member_metadata(writer, metadata),
            Value::AssignmentEpoch(epoch) => writer.out.put_i32(*epoch),
            Value::TargetAssignment(target) => write_partitions(&mut writer, target, None),
            Value::CurrentAssignment(current) => {
                writer.out.put_i32(current.epoch);
                writer.out.put_i32(current.previous_epoch);
                writer.out.put_u8(current.state as u8);
                let epochs_of = level.allows(ASSIGNMENT_EPOCHS_LEVEL).then_some(*current);
                write_partitions(&mut writer, &current.assigned, epochs_of);
                write_partitions(&mut writer, &current.revoking, epochs_of);
            }
        }
        writer.end_struct();
        writer.out
    }
}

/// Encodes an offset in version 3, or in version 1 if it has an expiry time, which only that
/// version can hold. Version 4 has a field for the topic id, but Burrow 1.2 reads only up to
/// version 3. The topic id therefore follows a value of version 3, where other readers ignore it.
fn encode_offset(StoredOffset { committed, .. }: &StoredOffset) -> Vec<u8> {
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

fn encode_classic_group(group: &StoredClassicGroup) -> Vec<u8> {
    let mut writer = Writer::new(3, false);
    writer.text(&group.protocol_type);
    writer.out.put_i32(group.generation);
    writer.nullable_text(group.protocol.as_deref());
    writer.nullable_text(group.leader.as_deref());
    writer.out.put_i64(group.state_timestamp.0);
    writer.array(&group.members, |writer, member| {
        writer.text(&member.id);
        writer.nullable_text(member.instance_id.as_deref());
        writer.text(&member.client.id);
        writer.text(&member.client.host);
        writer.millis(member.rebalance_timeout);
        writer.millis(member.session_timeout);
        writer.bytes(&member.metadata);
        writer.bytes(&member.assignment);
    });
    writer.out
}

fn encode_member_metadata(mut writer: Writer, metadata: &MemberMetadata) -> Vec<u8> {
    writer.nullable_text(metadata.instance_id.as_deref());
    writer.nullable_text(metadata.rack.as_deref());
    writer.text(&metadata.client.id);
    writer.text(&metadata.client.host);
    writer.array(&metadata.topics, |writer, topic| writer.text(topic));
    writer.text(&metadata.regex);
    writer.millis(metadata.rebalance_timeout);
    writer.nullable_text(metadata.assignor.as_deref());
    match &metadata.classic {
        None => writer.end_struct(),
        Some((session_timeout, protocols)) => writer.end_struct_with(|field| {
            field.out.put_u8(1); // The struct is not null.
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

/// With `epochs_of`, each partition also gets the epoch since which that member has owned it.
fn write_partitions(
    writer: &mut Writer,
    partitions: &Partitions,
    epochs_of: Option<&CurrentAssignment>,
) {
    let all = Vec::from_iter(partitions.iter().copied());
    let topics: Vec<&[PartitionId]> =
        all.chunk_by(|left, right| left.topic == right.topic).collect();
    writer.array(topics, |writer, of_topic| {
        writer.out.put_u128(of_topic[0].topic.0);
        writer.array(of_topic, |writer, partition| writer.out.put_i32(partition.index));
        let Some(current) = epochs_of else { return writer.end_struct() };
        writer.end_struct_with(|field| {
            field.array(of_topic, |field, &partition| {
                field.out.put_i32(current.first_epoch(partition))
            });
        });
    });
}
