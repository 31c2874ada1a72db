//! Reading records back, in the versions that are written.

use bytes::Buf;
use millrace_cluster::{PartitionId, Timestamp, TopicId};

use super::{Key, Malformed, Reader, StoredClassic, StoredMember};
use crate::consumer::{Holding, Progress};
use crate::{Client, Committed, Partitions, Profile, Protocol};

/// The group and the key; `None` for a kind of record that a later release may have written.
pub(crate) fn read_key(bytes: &[u8]) -> Result<Option<(&str, Key<'_>)>, Malformed> {
    let (mut reader, kind) = Reader::new(bytes)?;
    if !matches!(kind, 1..=3 | 5..=8) {
        return Ok(None);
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
    Ok(Some((group, key)))
}

pub(crate) fn read_offset(bytes: &[u8]) -> Result<Committed, Malformed> {
    let (mut reader, version @ (1 | 3 | 4)) = Reader::new(bytes)? else { return Err(Malformed) };
    reader.is_flexible = version == 4;
    Ok(Committed {
        offset: reader.i64()?,
        leader_epoch: if version >= 3 { reader.i32()? } else { -1 },
        metadata: reader.text()?.to_owned(),
        at: Timestamp(reader.i64()?),
        expires: (version == 1).then(|| reader.i64().map(Timestamp)).transpose()?,
        topic: match version {
            3 => Some(reader).filter(|it| !it.rest.is_empty()),
            _ => reader.end_struct()?,
        }
        .map(|mut it| it.rest.try_get_u128().map(TopicId))
        .transpose()?,
    })
}

pub(crate) fn read_classic(bytes: &[u8]) -> Result<StoredClassic, Malformed> {
    let (mut reader, 3) = Reader::new(bytes)? else { return Err(Malformed) };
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
    })
}

/// An epoch, and the hash of the topics if there is one.
pub(crate) fn read_epoch(bytes: &[u8]) -> Result<(i32, i64), Malformed> {
    let mut reader = flexible(bytes)?;
    Ok((reader.i32()?, reader.end_struct()?.map_or(Ok(0), |mut field| field.i64())?))
}

pub(crate) fn read_profile(bytes: &[u8]) -> Result<Profile, Malformed> {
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
    Ok(Profile {
        instance: reader.owned_text()?,
        rack: reader.owned_text()?,
        client: client(&mut reader)?,
        topics: reader.array(Reader::text)?.into_iter().map(str::to_owned).collect(),
        regex: reader.owned_text()?.unwrap_or_default(),
        rebalance_timeout: reader.millis()?,
        assignor: reader.owned_text()?,
        classic: reader.end_struct()?.map(classic).transpose()?,
    })
}

pub(crate) fn read_target(bytes: &[u8]) -> Result<Partitions, Malformed> {
    partitions(&mut flexible(bytes)?)
}

pub(crate) fn read_holding(bytes: &[u8]) -> Result<Holding, Malformed> {
    let mut reader = flexible(bytes)?;
    Ok(Holding {
        since: Default::default(),
        epoch: reader.i32()?,
        previous_epoch: reader.i32()?,
        progress: match reader.rest.try_get_u8()? {
            0 => Progress::Settled,
            1 => Progress::Revoking,
            2 => Progress::Awaiting,
            _ => return Err(Malformed),
        },
        assigned: partitions(&mut reader)?,
        revoking: partitions(&mut reader)?,
    })
}

fn flexible(bytes: &[u8]) -> Result<Reader<'_>, Malformed> {
    let (reader, 0) = Reader::new(bytes)? else { return Err(Malformed) };
    Ok(Reader { is_flexible: true, ..reader })
}

fn client(reader: &mut Reader<'_>) -> Result<Client, Malformed> {
    Ok(Client { id: reader.text()?.to_owned(), host: reader.text()?.to_owned() })
}

fn partitions(reader: &mut Reader<'_>) -> Result<Partitions, Malformed> {
    let topics = reader.array(|reader| {
        let topic = TopicId(reader.rest.try_get_u128()?);
        let of_topic = reader.array(|reader| Ok(PartitionId { topic, index: reader.i32()? }))?;
        reader.end_struct().map(|_| of_topic)
    })?;
    Ok(topics.into_iter().flatten().collect())
}
