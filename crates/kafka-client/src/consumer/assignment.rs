//! The consumer protocol of classic groups: subscriptions, assignments and the range assignor.

use std::collections::BTreeMap;

use bytes::{Buf, BufMut, Bytes};

use crate::metadata::group_by_topic;
use crate::{Metadata, TopicPartition};

/// Every Kafka client supports this assignor.
pub(super) const ASSIGNOR: &str = "range";

/// Gives each subscriber of a topic a range of its partitions, in the order of the member ids.
pub(super) fn assign(
    members: &BTreeMap<String, Vec<String>>,
    metadata: &Metadata,
) -> BTreeMap<String, Vec<TopicPartition>> {
    let mut assignments: BTreeMap<_, _> =
        members.keys().map(|id| (id.clone(), Vec::new())).collect();
    for topic in metadata.topics.keys() {
        let mut partitions = metadata.partitions(topic).unwrap_or_default().into_iter();
        let subscribers =
            Vec::from_iter(members.iter().filter(|(_, topics)| topics.contains(topic)));
        for (remaining_subscribers, (id, _)) in (1..=subscribers.len()).rev().zip(subscribers) {
            let count = partitions.len().div_ceil(remaining_subscribers);
            assignments.entry(id.clone()).or_default().extend(partitions.by_ref().take(count));
        }
    }
    assignments
}

pub(super) fn encode_subscription(topics: &[String]) -> Bytes {
    encode(topics.iter(), |out, topic| put_string(out, topic))
}

pub(super) fn encode_assignment(partitions: &[TopicPartition]) -> Bytes {
    let topics = Vec::from_iter(group_by_topic(
        partitions.iter().map(|partition| (partition, partition.index)),
    ));
    encode(topics.iter(), |out, (name, indexes)| {
        put_string(out, name);
        out.put_i32(indexes.len() as i32);
        indexes.iter().for_each(|&index| out.put_i32(index));
    })
}

// Other members wrote the input of the next two functions, so no length in it is trusted. Every
// version starts with the same fields.

pub(super) fn decode_subscription(bytes: &[u8]) -> Option<Vec<String>> {
    take_array(&mut bytes.get(2..)?, |rest| take_string(rest).map(str::to_owned))
}

pub(crate) fn decode_assignment(bytes: &[u8]) -> Option<Vec<TopicPartition>> {
    let topics = take_array(&mut bytes.get(2..)?, |rest| {
        let topic = std::sync::Arc::<str>::from(take_string(rest)?);
        take_array(rest, |rest| {
            Some(TopicPartition { topic: topic.clone(), index: rest.try_get_i32().ok()? })
        })
    });
    Some(topics?.concat())
}

/// Encodes version 0 of a subscription or an assignment: an array, and null user data.
fn encode<T>(items: impl ExactSizeIterator<Item = T>, put: impl Fn(&mut Vec<u8>, T)) -> Bytes {
    let mut out = vec![0, 0];
    out.put_i32(items.len() as i32);
    items.for_each(|item| put(&mut out, item));
    out.put_i32(-1);
    out.into()
}

fn put_string(out: &mut Vec<u8>, text: &str) {
    out.put_i16(text.len() as i16);
    out.put_slice(text.as_bytes());
}

fn take_array<'a, T>(
    rest: &mut &'a [u8],
    item: impl Fn(&mut &'a [u8]) -> Option<T>,
) -> Option<Vec<T>> {
    (0..rest.try_get_i32().ok()?).map(|_| item(rest)).collect()
}

fn take_string<'a>(rest: &mut &'a [u8]) -> Option<&'a str> {
    let size_bytes = usize::try_from(rest.try_get_i16().ok()?).ok()?;
    str::from_utf8(rest.split_off(..size_bytes)?).ok()
}
