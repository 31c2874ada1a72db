//! What consumers put inside the classic protocol's bytes, which are otherwise opaque.

use std::collections::BTreeSet;

use bytes::{BufMut, Bytes};
use millrace_ids::PartitionId;
use millrace_metadata::ClusterState;

use crate::Partitions;
use crate::record::{Malformed, Reader, Writer};

pub(crate) const CONSUMER: &str = "consumer";
const NEWEST_VERSION: i16 = 3;

#[derive(Debug)]
pub(crate) struct Subscription {
    pub(crate) topics: BTreeSet<String>,
    pub(crate) owned: Partitions,
    pub(crate) rack: Option<String>,
}

/// Every version starts with these.
pub(crate) fn subscribed_topics(metadata: &[u8]) -> Result<Vec<&str>, Malformed> {
    Reader::new(metadata)?.0.array(Reader::text)
}

pub(crate) fn read_subscription(
    metadata: &[u8],
    state: &ClusterState,
) -> Result<Subscription, Malformed> {
    let (mut reader, version @ 0..) = Reader::new(metadata)? else { return Err(Malformed) };
    let topics = reader.array(Reader::text)?.into_iter().map(str::to_owned).collect();
    reader.bytes()?; // The assignor's own data.
    let owned = if version >= 1 { read_partitions(&mut reader, state)? } else { Partitions::new() };
    // The generation comes before the rack.
    let rack = if version >= 3 { reader.i32().and_then(|_| reader.owned_text())? } else { None };
    Ok(Subscription { topics, owned, rack: rack.filter(|rack| !rack.is_empty()) })
}

/// `None` also if it holds an assignor's own data, which no broker could carry on.
pub(crate) fn read_assignment(assignment: &[u8], state: &ClusterState) -> Option<Partitions> {
    if assignment.is_empty() {
        return Some(Partitions::new());
    }
    let (mut reader, _) = Reader::new(assignment).ok()?;
    let partitions = read_partitions(&mut reader, state).ok()?;
    reader.bytes().ok()?.is_empty().then_some(partitions)
}

/// In the version of the member's `subscription`.
pub(crate) fn write_assignment(
    partitions: &Partitions,
    subscription: &[u8],
    state: &ClusterState,
) -> Bytes {
    let version = Reader::new(subscription).map_or(0, |(_, version)| version.min(NEWEST_VERSION));
    let all = Vec::from_iter(partitions.iter().copied());
    let topics = all.chunk_by(|a, b| a.topic == b.topic);
    let topics: Vec<_> = topics.filter_map(|it| Some((state.topic(it[0].topic)?, it))).collect();
    let mut writer = Writer::new(version, false);
    writer.array(topics, |writer, (topic, partitions)| {
        writer.text(&topic.name);
        writer.array(partitions, |writer, partition| writer.out.put_i32(partition.index));
    });
    writer.length(None);
    writer.out.into()
}

fn read_partitions(reader: &mut Reader<'_>, state: &ClusterState) -> Result<Partitions, Malformed> {
    let topics = reader.array(|reader| Ok((reader.text()?, reader.array(Reader::i32)?)))?;
    let known = topics.into_iter().filter_map(|(name, indexes)| {
        let topic = state.topic_by_name(name)?.id;
        Some(indexes.into_iter().map(move |index| PartitionId { topic, index }))
    });
    Ok(known.flatten().collect())
}
