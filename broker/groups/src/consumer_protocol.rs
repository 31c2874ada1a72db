//! The subscriptions and assignments that consumers embed in the classic protocol, as in Kafka's
//! `ConsumerProtocol`. For other protocol types, these bytes are opaque.

use std::collections::BTreeSet;

use bytes::{BufMut, Bytes};
use millrace_ids::PartitionId;
use millrace_metadata::ClusterState;

use crate::Partitions;
use crate::record::{Malformed, Reader, Writer};

/// The protocol type of a classic group whose members are consumers.
pub(crate) const CONSUMER_PROTOCOL_TYPE: &str = "consumer";
const NEWEST_VERSION: i16 = 3;

#[derive(Debug)]
pub(crate) struct Subscription {
    pub(crate) topics: BTreeSet<String>,
    pub(crate) owned: Partitions,
    pub(crate) rack: Option<String>,
}

/// Reads only the topics of a subscription. They are the first field in every version.
pub(crate) fn subscribed_topics(metadata: &[u8]) -> Result<Vec<&str>, Malformed> {
    let (mut reader, _version) = Reader::new(metadata)?;
    reader.array(Reader::text)
}

pub(crate) fn read_subscription(
    metadata: &[u8],
    state: &ClusterState,
) -> Result<Subscription, Malformed> {
    let (mut reader, version @ 0..) = Reader::new(metadata)? else { return Err(Malformed) };
    let topics = reader.array(Reader::text)?.into_iter().map(str::to_owned).collect();
    reader.bytes()?; // Skip the assignor's user data.
    let owned = if version >= 1 { read_partitions(&mut reader, state)? } else { Partitions::new() };
    let mut rack = None;
    if version >= 3 {
        reader.i32()?; // Skip the generation.
        rack = reader.owned_text()?;
    }
    Ok(Subscription { topics, owned, rack: rack.filter(|rack| !rack.is_empty()) })
}

/// Returns `None` if the assignment is malformed, or if it has user data of the client's assignor,
/// which a server-side assignor could not maintain.
pub(crate) fn read_assignment(assignment: &[u8], state: &ClusterState) -> Option<Partitions> {
    if assignment.is_empty() {
        return Some(Partitions::new());
    }
    let (mut reader, _) = Reader::new(assignment).ok()?;
    let partitions = read_partitions(&mut reader, state).ok()?;
    reader.bytes().ok()?.is_empty().then_some(partitions)
}

/// Encodes an assignment in the version of the member's `subscription`.
pub(crate) fn write_assignment(
    partitions: &Partitions,
    subscription: &[u8],
    state: &ClusterState,
) -> Bytes {
    let version = Reader::new(subscription).map_or(0, |(_, version)| version.min(NEWEST_VERSION));
    let all = Vec::from_iter(partitions.iter().copied());
    let by_topic = all.chunk_by(|left, right| left.topic == right.topic);
    let topics: Vec<_> =
        by_topic.filter_map(|of_topic| Some((state.topic(of_topic[0].topic)?, of_topic))).collect();
    let mut writer = Writer::new(version, false);
    writer.array(topics, |writer, (topic, partitions)| {
        writer.text(&topic.name);
        writer.array(partitions, |writer, partition| writer.out.put_i32(partition.index));
    });
    writer.length(None); // The user data is null.
    writer.out.into()
}

/// Skips the partitions of topics that do not exist.
fn read_partitions(reader: &mut Reader<'_>, state: &ClusterState) -> Result<Partitions, Malformed> {
    let topics = reader.array(|reader| Ok((reader.text()?, reader.array(Reader::i32)?)))?;
    let known = topics.into_iter().filter_map(|(name, indexes)| {
        let topic = state.topic_by_name(name)?.id;
        Some(indexes.into_iter().map(move |index| PartitionId { topic, index }))
    });
    Ok(known.flatten().collect())
}
