//! What members of a classic group tell each other, and how the leader shares partitions out.

use std::collections::BTreeMap;

use bytes::{Buf, BufMut, Bytes};

use crate::metadata::by_topic;
use crate::{Metadata, TopicPartition};

/// Every client has it.
pub(super) const ASSIGNOR: &str = "range";

/// Each topic's partitions go in runs to its subscribers, in the order of their ids.
pub(super) fn assign(
    members: &BTreeMap<String, Vec<String>>,
    metadata: &Metadata,
) -> BTreeMap<String, Vec<TopicPartition>> {
    let mut shares: BTreeMap<_, _> = members.keys().map(|id| (id.clone(), Vec::new())).collect();
    for topic in metadata.topics.keys() {
        let mut partitions = metadata.partitions(topic).unwrap_or_default().into_iter();
        let subscribers =
            Vec::from_iter(members.iter().filter(|(_, topics)| topics.contains(topic)));
        for (left, (id, _)) in (1..=subscribers.len()).rev().zip(subscribers) {
            let count = partitions.len().div_ceil(left);
            shares.entry(id.clone()).or_default().extend(partitions.by_ref().take(count));
        }
    }
    shares
}

pub(super) fn write_subscription(topics: &[String]) -> Bytes {
    write(topics.iter(), |out, topic| put_text(out, topic))
}

pub(super) fn write_assignment(partitions: &[TopicPartition]) -> Bytes {
    let topics = Vec::from_iter(by_topic(partitions.iter().map(|it| (it, it.index))));
    write(topics.iter(), |out, (name, indexes)| {
        put_text(out, name);
        out.put_i32(indexes.len() as i32);
        indexes.iter().for_each(|&index| out.put_i32(index));
    })
}

// Other members wrote these two, so no length in them is believed. Every version starts alike.

pub(super) fn read_subscription(bytes: &[u8]) -> Option<Vec<String>> {
    array(&mut bytes.get(2..)?, |rest| text(rest).map(str::to_owned))
}

pub(crate) fn read_assignment(bytes: &[u8]) -> Option<Vec<TopicPartition>> {
    let topics = array(&mut bytes.get(2..)?, |rest| {
        let topic = std::sync::Arc::<str>::from(text(rest)?);
        array(rest, |rest| {
            Some(TopicPartition { topic: topic.clone(), index: rest.try_get_i32().ok()? })
        })
    });
    Some(topics?.concat())
}

/// Version 0: an array, and no data of the assignor's own.
fn write<T>(items: impl ExactSizeIterator<Item = T>, put: impl Fn(&mut Vec<u8>, T)) -> Bytes {
    let mut out = vec![0, 0];
    out.put_i32(items.len() as i32);
    items.for_each(|item| put(&mut out, item));
    out.put_i32(-1);
    out.into()
}

fn put_text(out: &mut Vec<u8>, text: &str) {
    out.put_i16(text.len() as i16);
    out.put_slice(text.as_bytes());
}

fn array<'a, T>(rest: &mut &'a [u8], item: impl Fn(&mut &'a [u8]) -> Option<T>) -> Option<Vec<T>> {
    (0..rest.try_get_i32().ok()?).map(|_| item(rest)).collect()
}

fn text<'a>(rest: &mut &'a [u8]) -> Option<&'a str> {
    let size_bytes = usize::try_from(rest.try_get_i16().ok()?).ok()?;
    str::from_utf8(rest.split_off(..size_bytes)?).ok()
}
