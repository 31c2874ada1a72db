//! Reading records back, in the versions that are written.

use bytes::Buf;
use millrace_ids::{LeaderEpoch, MetadataSequence, PartitionId, Timestamp, TopicId};

use super::{Key, Malformed, Reader, RecordError, StoredClassic, StoredEpoch, StoredMember};
use crate::consumer::{Holding, Progress};
use crate::offsets::StoredOffset;
use crate::{ClientInfo, MemberMetadata, OffsetAndMetadata, Partitions, Protocol};

/// The group and the key.
pub(crate) fn read_key(bytes: &[u8]) -> Result<(&str, Key<'_>), RecordError> {
    let (mut reader, kind) = Reader::new(bytes)?;
    if !matches!(kind, 1..=3 | 5..=8) {
        return Err(RecordError::UnknownKind(kind));
    }
    let group = reader.text()?;
    let key = match kind {
        1 => Key::Offset(reader.text()?, reader.i32()?),
        2 => Key::Classic,
        3 => Key::Epoch,
        5 => Key::Profile(reader.text()?),
        6 => Key::AssignmentEpoch,
        7 => Key::Target(reader.text()?),
        _ => Key::Holding(reader.text()?),
    };
    Ok((group, key))
}

pub(crate) fn read_offset(bytes: &[u8]) -> Result<StoredOffset, RecordError> {
    let (mut reader, version) = versioned(bytes, &[1, 3])?;
    let committed = OffsetAndMetadata {
        offset: reader.i64()?,
        leader_epoch: if version >= 3 { reader.i32()? } else { -1 },
        metadata: reader.text()?.to_owned(),
        commit_timestamp: Timestamp(reader.i64()?),
        expire_timestamp: (version == 1).then(|| reader.i64().map(Timestamp)).transpose()?,
        topic_id: trailing(&mut reader, topic_id)?.filter(|topic| topic.0 != 0),
    };
    let truncation_epoch = trailing(&mut reader, Reader::i32)?.map(LeaderEpoch);
    Ok(StoredOffset { committed, truncation_epoch })
}

pub(crate) fn read_classic(bytes: &[u8]) -> Result<StoredClassic, RecordError> {
    let (mut reader, _) = versioned(bytes, &[3])?;
    Ok(StoredClassic {
        protocol_type: reader.text()?.to_owned(),
        generation: reader.i32()?,
        protocol: reader.owned_text()?,
        leader: reader.owned_text()?,
        since: Timestamp(reader.i64()?),
        members: reader.array(|reader| {
            Ok(StoredMember {
                id: reader.text()?.to_owned(),
                instance: reader.owned_text()?,
                client: client(reader)?,
                rebalance_timeout: reader.millis()?,
                session_timeout: reader.millis()?,
                metadata: reader.bytes()?,
                assignment: reader.bytes()?,
            })
        })?,
        assigned_at: assigned_at(&mut reader)?,
    })
}

/// An assignment epoch has only the first field.
pub(crate) fn read_epoch(bytes: &[u8]) -> Result<StoredEpoch, RecordError> {
    let mut reader = flexible(bytes)?;
    Ok(StoredEpoch {
        epoch: reader.i32()?,
        topics_hash: reader.end_struct()?.map_or(Ok(0), |mut field| field.i64())?,
        assigned_at: assigned_at(&mut reader)?,
    })
}

pub(crate) fn read_profile(bytes: &[u8]) -> Result<MemberMetadata, RecordError> {
    let mut reader = flexible(bytes)?;
    let classic = |mut field: Reader<'_>| {
        field.rest.try_get_u8()?;
        let session_timeout = field.millis()?;
        let protocols = field.array(|field| {
            let protocol = Protocol { name: field.text()?.to_owned(), metadata: field.bytes()? };
            field.end_struct().map(|_| protocol)
        })?;
        Ok::<_, Malformed>((session_timeout, protocols))
    };
    Ok(MemberMetadata {
        instance_id: reader.owned_text()?,
        rack: reader.owned_text()?,
        client: client(&mut reader)?,
        topics: reader.array(Reader::text)?.into_iter().map(str::to_owned).collect(),
        regex: reader.owned_text()?.unwrap_or_default(),
        rebalance_timeout: reader.millis()?,
        assignor: reader.owned_text()?,
        classic: reader.end_struct()?.map(classic).transpose()?,
    })
}

pub(crate) fn read_target(bytes: &[u8]) -> Result<Partitions, RecordError> {
    Ok(partitions(&mut flexible(bytes)?)?)
}

pub(crate) fn read_holding(bytes: &[u8]) -> Result<Holding, RecordError> {
    let mut reader = flexible(bytes)?;
    Ok(Holding {
        since: Default::default(),
        epoch: reader.i32()?,
        previous_epoch: reader.i32()?,
        progress: match reader.rest.try_get_u8().map_err(Malformed::from)? {
            0 => Progress::Settled,
            1 => Progress::Revoking,
            2 => Progress::Awaiting,
            _ => return Err(RecordError::Malformed),
        },
        assigned: partitions(&mut reader)?,
        revoking: partitions(&mut reader)?,
    })
}

fn versioned<'a>(bytes: &'a [u8], known: &[i16]) -> Result<(Reader<'a>, i16), RecordError> {
    let (reader, version) = Reader::new(bytes)?;
    if !known.contains(&version) {
        return Err(RecordError::UnknownVersion(version));
    }
    Ok((reader, version))
}

fn flexible(bytes: &[u8]) -> Result<Reader<'_>, RecordError> {
    let (reader, _) = versioned(bytes, &[0])?;
    Ok(Reader { is_flexible: true, ..reader })
}

/// Reads a field that may follow Kafka's.
fn trailing<'a, T>(
    reader: &mut Reader<'a>,
    read: impl FnOnce(&mut Reader<'a>) -> Result<T, Malformed>,
) -> Result<Option<T>, Malformed> {
    if reader.rest.is_empty() { Ok(None) } else { read(reader).map(Some) }
}

fn assigned_at(reader: &mut Reader<'_>) -> Result<MetadataSequence, Malformed> {
    let sequence = trailing(reader, |reader| Ok(reader.rest.try_get_u64()?))?;
    Ok(MetadataSequence(sequence.unwrap_or(0)))
}

fn topic_id(reader: &mut Reader<'_>) -> Result<TopicId, Malformed> {
    Ok(TopicId(reader.rest.try_get_u128()?))
}

fn client(reader: &mut Reader<'_>) -> Result<ClientInfo, Malformed> {
    Ok(ClientInfo { id: reader.text()?.to_owned(), host: reader.text()?.to_owned() })
}

fn partitions(reader: &mut Reader<'_>) -> Result<Partitions, Malformed> {
    let topics = reader.array(|reader| {
        let topic = topic_id(reader)?;
        let of_topic = reader.array(|reader| Ok(PartitionId { topic, index: reader.i32()? }))?;
        reader.end_struct().map(|_| of_topic)
    })?;
    Ok(topics.into_iter().flatten().collect())
}
