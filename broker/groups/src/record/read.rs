//! Decodes the records of `__consumer_offsets`, in the versions that Millrace writes.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Buf;
use millrace_ids::{LeaderEpoch, MetadataSequence, PartitionId, Timestamp, TopicId};

use super::{
    Key, Malformed, Reader, RecordError, StoredClassicGroup, StoredEpoch, StoredMember,
    StoredOffset,
};
use crate::reconciliation::{CurrentAssignment, MemberState};
use crate::{ClientInfo, MemberMetadata, OffsetAndMetadata, Partitions, Protocol};

/// Returns the group id and the rest of the key.
pub(crate) fn read_key(bytes: &[u8]) -> Result<(&str, Key<'_>), RecordError> {
    let (mut reader, kind) = Reader::new(bytes)?;
    if !matches!(kind, 1..=3 | 5..=8) {
        return Err(RecordError::UnknownKind(kind));
    }
    let group = reader.text()?;
    let key = match kind {
        1 => Key::Offset(reader.text()?, reader.i32()?),
        2 => Key::ClassicGroup,
        3 => Key::GroupEpoch,
        5 => Key::MemberMetadata(reader.text()?),
        6 => Key::AssignmentEpoch,
        7 => Key::TargetAssignment(reader.text()?),
        _ => Key::CurrentAssignment(reader.text()?),
    };
    Ok((group, key))
}

pub(crate) fn read_offset(bytes: &[u8]) -> Result<StoredOffset, RecordError> {
    let (mut reader, version) = versioned(bytes, &[1, 3])?;
    let offset = reader.i64()?;
    let leader_epoch = if version == 3 { reader.i32()? } else { -1 };
    let metadata = reader.text()?.to_owned();
    let commit_timestamp = Timestamp(reader.i64()?);
    let expire_timestamp = if version == 1 { Some(Timestamp(reader.i64()?)) } else { None };
    let topic_id = trailing(&mut reader, read_topic_id)?.filter(|topic| topic.0 != 0);
    let committed = OffsetAndMetadata {
        topic_id,
        offset,
        leader_epoch,
        metadata,
        commit_timestamp,
        expire_timestamp,
    };
    let truncation_epoch = trailing(&mut reader, Reader::i32)?.map(LeaderEpoch);
    Ok(StoredOffset { committed, truncation_epoch })
}

pub(crate) fn read_classic_group(bytes: &[u8]) -> Result<StoredClassicGroup, RecordError> {
    let (mut reader, _) = versioned(bytes, &[3])?;
    Ok(StoredClassicGroup {
        protocol_type: reader.text()?.to_owned(),
        generation: reader.i32()?,
        protocol: reader.owned_text()?,
        leader: reader.owned_text()?,
        state_timestamp: Timestamp(reader.i64()?),
        members: reader.array(|reader| {
            Ok(StoredMember {
                id: reader.text()?.to_owned(),
                instance_id: reader.owned_text()?,
                client: read_client(reader)?,
                rebalance_timeout: reader.millis()?,
                session_timeout: reader.millis()?,
                metadata: reader.bytes()?,
                assignment: reader.bytes()?,
            })
        })?,
        assigned_at: read_assigned_at(&mut reader)?,
    })
}

/// Reads a group epoch or an assignment epoch. The record of an assignment epoch has only the first
/// field.
pub(crate) fn read_epoch(bytes: &[u8]) -> Result<StoredEpoch, RecordError> {
    let mut reader = flexible(bytes)?;
    let epoch = reader.i32()?;
    let topics_hash = match reader.end_struct()? {
        Some(mut field) => field.i64()?,
        None => 0,
    };
    Ok(StoredEpoch { epoch, topics_hash, assigned_at: read_assigned_at(&mut reader)? })
}

pub(crate) fn read_member_metadata(bytes: &[u8]) -> Result<MemberMetadata, RecordError> {
    let mut reader = flexible(bytes)?;
    Ok(MemberMetadata {
        instance_id: reader.owned_text()?,
        rack: reader.owned_text()?,
        client: read_client(&mut reader)?,
        topics: reader.array(Reader::text)?.into_iter().map(str::to_owned).collect(),
        regex: reader.owned_text()?.unwrap_or_default(),
        rebalance_timeout: reader.millis()?,
        assignor: reader.owned_text()?,
        classic: reader.end_struct()?.map(read_classic_member_metadata).transpose()?,
    })
}

/// Reads the session timeout and the protocols of a classic member of a consumer group.
fn read_classic_member_metadata(
    mut field: Reader<'_>,
) -> Result<(Duration, Vec<Protocol>), Malformed> {
    field.rest.try_get_u8()?; // Skip the byte that says that the struct is not null.
    let session_timeout = field.millis()?;
    let protocols = field.array(|field| {
        let protocol = Protocol { name: field.text()?.to_owned(), metadata: field.bytes()? };
        field.end_struct()?;
        Ok(protocol)
    })?;
    // No member can join without a protocol, and the group relies on there being one.
    if protocols.is_empty() {
        return Err(Malformed);
    }
    Ok((session_timeout, protocols))
}

pub(crate) fn read_target_assignment(bytes: &[u8]) -> Result<Partitions, RecordError> {
    Ok(read_partitions(&mut flexible(bytes)?, &mut BTreeMap::new())?)
}

pub(crate) fn read_current_assignment(bytes: &[u8]) -> Result<CurrentAssignment, RecordError> {
    let mut reader = flexible(bytes)?;
    let mut owned_since = BTreeMap::new();
    Ok(CurrentAssignment {
        epoch: reader.i32()?,
        previous_epoch: reader.i32()?,
        state: match reader.rest.try_get_u8().map_err(Malformed::from)? {
            0 => MemberState::Stable,
            1 => MemberState::UnrevokedPartitions,
            2 => MemberState::UnreleasedPartitions,
            _ => return Err(RecordError::Malformed),
        },
        assigned: read_partitions(&mut reader, &mut owned_since)?,
        revoking: read_partitions(&mut reader, &mut owned_since)?,
        owned_since,
    })
}

/// Returns a reader and the value's version, which must be one of `known`.
fn versioned<'a>(bytes: &'a [u8], known: &[i16]) -> Result<(Reader<'a>, i16), RecordError> {
    let (reader, version) = Reader::new(bytes)?;
    if !known.contains(&version) {
        return Err(RecordError::UnknownVersion(version));
    }
    Ok((reader, version))
}

/// Returns a reader for a value of version 0 in the flexible encoding.
fn flexible(bytes: &[u8]) -> Result<Reader<'_>, RecordError> {
    let (reader, _) = versioned(bytes, &[0])?;
    Ok(Reader { is_flexible: true, ..reader })
}

/// Reads one of Millrace's optional fields, which follow Kafka's fields.
fn trailing<'a, T>(
    reader: &mut Reader<'a>,
    read: impl FnOnce(&mut Reader<'a>) -> Result<T, Malformed>,
) -> Result<Option<T>, Malformed> {
    if reader.rest.is_empty() { Ok(None) } else { read(reader).map(Some) }
}

fn read_assigned_at(reader: &mut Reader<'_>) -> Result<MetadataSequence, Malformed> {
    let sequence = trailing(reader, |reader| Ok(reader.rest.try_get_u64()?))?;
    Ok(MetadataSequence(sequence.unwrap_or(0)))
}

fn read_topic_id(reader: &mut Reader<'_>) -> Result<TopicId, Malformed> {
    Ok(TopicId(reader.rest.try_get_u128()?))
}

fn read_client(reader: &mut Reader<'_>) -> Result<ClientInfo, Malformed> {
    Ok(ClientInfo { id: reader.text()?.to_owned(), host: reader.text()?.to_owned() })
}

/// Also adds the partitions' assignment epochs to `owned_since`, if the record has them.
fn read_partitions(
    reader: &mut Reader<'_>,
    owned_since: &mut BTreeMap<PartitionId, i32>,
) -> Result<Partitions, Malformed> {
    let topics = reader.array(|reader| {
        let topic = read_topic_id(reader)?;
        let of_topic = reader.array(|reader| Ok(PartitionId { topic, index: reader.i32()? }))?;
        if let Some(mut field) = reader.end_struct()? {
            let epochs = field.array(Reader::i32)?;
            if epochs.len() != of_topic.len() {
                return Err(Malformed);
            }
            owned_since.extend(of_topic.iter().copied().zip(epochs));
        }
        Ok(of_topic)
    })?;
    Ok(topics.into_iter().flatten().collect())
}
