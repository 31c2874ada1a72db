//! OffsetFetch.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use bytes::Bytes;
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::offset_fetch_response::{
    OffsetFetchResponseGroup, OffsetFetchResponsePartition, OffsetFetchResponsePartitions,
    OffsetFetchResponseTopic, OffsetFetchResponseTopics,
};
use kafka_protocol::messages::{OffsetFetchRequest, OffsetFetchResponse, TopicName};
use millrace_groups::{MemberIdentity, NamedPartition, OffsetAndMetadata};
use millrace_kafka_wire::request::MAX_ELEMENTS;
use millrace_lag::UNCHANGED_FOR_TAG;
use millrace_metadata::access::Operation;

use super::ask;
use super::mirrored::COPIED;
use crate::api::caller::Caller;
use crate::api::codes::{Failure, error_of};
use crate::api::lookup;
use crate::api::repeats::distinct;
use crate::node::Node;
use crate::shards::Access;

const FIRST_FETCH_WITH_GROUP_ERROR: i16 = 2;
const FIRST_FETCH_WITH_MANY_GROUPS: i16 = 8;

/// Topics, each with some of its partitions; `None` asks for all that have an offset.
type Asked = Option<Vec<(TopicName, Vec<i32>)>>;

/// What an OffsetFetch asks of all its groups.
#[derive(Clone, Copy)]
struct Terms {
    must_be_stable: bool,
    tells_stillness: bool,
}

pub(in crate::api) async fn fetch(
    node: &Arc<Node>,
    caller: &Caller,
    version: i16,
    request: OffsetFetchRequest,
) -> OffsetFetchResponse {
    let terms = Terms {
        must_be_stable: request.require_stable,
        tells_stillness: request.unknown_tagged_fields.contains_key(&UNCHANGED_FOR_TAG),
    };
    if version < FIRST_FETCH_WITH_MANY_GROUPS {
        return fetch_one_group(node, caller, version, request, terms).await;
    }
    let (mut groups, mut room) = (Vec::new(), MAX_ELEMENTS);
    for (group, _) in distinct(request.groups, |group| group.group_id.clone()) {
        let is_member = group.member_id.is_some() || group.member_epoch >= 0;
        let member = group.member_id.as_deref().unwrap_or_default();
        let from = is_member.then_some(MemberIdentity {
            member_id: member,
            instance_id: None,
            epoch: group.member_epoch,
        });
        let asked = group
            .topics
            .map(|topics| topics.into_iter().map(|it| (it.name, it.partition_indexes)).collect());
        let found = async {
            read(node, caller, &group.group_id, from, &trim(asked, &mut room)?, terms).await
        }
        .await;
        let response = OffsetFetchResponseGroup::default()
            .with_group_id(group.group_id)
            .with_error_code(error_of(&found).0);
        groups.push(response.with_topics(found.unwrap_or_default()));
    }
    OffsetFetchResponse::default().with_groups(groups)
}

async fn fetch_one_group(
    node: &Arc<Node>,
    caller: &Caller,
    version: i16,
    request: OffsetFetchRequest,
    terms: Terms,
) -> OffsetFetchResponse {
    let asked = request
        .topics
        .map(|topics| topics.into_iter().map(|it| (it.name, it.partition_indexes)).collect());
    let asked = trim(asked, &mut { MAX_ELEMENTS });
    let found = async {
        read(node, caller, &request.group_id, None, asked.as_ref().map_err(Failure::clone)?, terms)
            .await
    }
    .await;
    let code = error_of(&found).0;
    let topics = match found {
        Err(_) if version < FIRST_FETCH_WITH_GROUP_ERROR => {
            arrange(&asked.unwrap_or_default(), &BTreeMap::new())
        }
        found => found.unwrap_or_default(),
    };
    let topics = topics.into_iter().map(|topic| {
        let partitions = topic.partitions.into_iter().map(|it| {
            OffsetFetchResponsePartition::default()
                .with_partition_index(it.partition_index)
                .with_committed_offset(it.committed_offset)
                .with_committed_leader_epoch(it.committed_leader_epoch)
                .with_metadata(it.metadata)
                .with_unknown_tagged_fields(it.unknown_tagged_fields)
                .with_error_code(if code == 0 { it.error_code } else { code })
        });
        OffsetFetchResponseTopic::default()
            .with_name(topic.name)
            .with_partitions(partitions.collect())
    });
    OffsetFetchResponse::default().with_error_code(code).with_topics(topics.collect())
}

async fn read(
    node: &Arc<Node>,
    caller: &Caller,
    group: &str,
    from: Option<MemberIdentity<'_>>,
    asked: &Asked,
    Terms { must_be_stable, tells_stillness }: Terms,
) -> Result<Vec<OffsetFetchResponseTopics>, Failure> {
    caller.on_group(Operation::Describe, group)?;
    let state = node.state();
    let named = asked.as_ref().map(|topics| {
        let all = topics
            .iter()
            .flat_map(|(name, indexes)| indexes.iter().map(move |&index| (name, index)));
        let known = all.filter(|(name, index)| {
            lookup::with_partition(&state, name, *index).is_ok() && caller.sees(name)
        });
        known.map(|(name, index)| (name.to_string(), index)).collect::<Vec<_>>()
    });
    let (found, unstable, still_ms) = ask(node, group, Access::Any, |shard, around| {
        let unstable =
            if must_be_stable { shard.unstable_partitions(group) } else { Default::default() };
        let found = shard.offsets(group, from, named.as_deref(), around.state)?;
        let still_ms = found.keys().filter(|_| tells_stillness).filter_map(|it| {
            Some((
                it.clone(),
                around.latest.0.saturating_sub(shard.offset_unchanged_since(group, it)?.0).max(0),
            ))
        });
        let still_ms = BTreeMap::from_iter(still_ms);
        Ok((found, unstable, still_ms))
    })
    .await?;
    let mut topics = arrange(asked, &found);
    for topic in topics.iter_mut().filter(|_| tells_stillness) {
        for partition in &mut topic.partitions {
            if let Some(ms) = still_ms.get(&(topic.name.to_string(), partition.partition_index)) {
                let field = Bytes::copy_from_slice(&ms.to_be_bytes());
                partition.unknown_tagged_fields.insert(UNCHANGED_FOR_TAG, field);
            }
        }
    }
    // KIP-447: the client asks again, until the transaction has ended.
    for topic in topics.iter_mut().filter(|_| !unstable.is_empty()) {
        for partition in &mut topic.partitions {
            if unstable.contains(&(topic.name.to_string(), partition.partition_index)) {
                *partition = OffsetFetchResponsePartitions::default()
                    .with_partition_index(partition.partition_index)
                    .with_committed_offset(-1)
                    .with_error_code(Code::UnstableOffsetCommit.code());
            }
        }
    }
    topics.retain(|topic| asked.is_some() || caller.sees(&topic.name));
    for topic in &mut topics {
        if let Err(code) = caller.on_topic(Operation::Describe, &topic.name) {
            topic.partitions.iter_mut().for_each(|it| it.error_code = code.code());
        }
    }
    Ok(topics)
}

/// Drops repeats, and takes the rest from the request's `room`: arrays of plain numbers escape the
/// limit on its elements, and each answer may be a thousand times its question.
fn trim(mut asked: Asked, room: &mut usize) -> Result<Asked, Failure> {
    let mut seen = HashSet::new();
    for (name, indexes) in asked.iter_mut().flatten() {
        let too_many =
            || Failure::new(Code::InvalidRequest, "the request names too many partitions");
        *room = room.checked_sub(indexes.len()).ok_or_else(too_many)?;
        indexes.retain(|&index| seen.insert((name.clone(), index)));
    }
    Ok(asked)
}

fn arrange(
    asked: &Asked,
    found: &BTreeMap<NamedPartition, OffsetAndMetadata>,
) -> Vec<OffsetFetchResponseTopics> {
    let mut by_topic = BTreeMap::<&str, BTreeMap<i32, OffsetFetchResponsePartitions>>::new();
    for ((name, index), committed) in found {
        let leader_epoch = Some(committed.leader_epoch).filter(|&it| it != COPIED);
        let partition = OffsetFetchResponsePartitions::default()
            .with_partition_index(*index)
            .with_committed_offset(committed.offset)
            .with_committed_leader_epoch(leader_epoch.unwrap_or(-1))
            .with_metadata(Some(committed.metadata.clone().into()));
        by_topic.entry(name).or_default().insert(*index, partition);
    }
    let topic = |name, partitions| {
        OffsetFetchResponseTopics::default().with_name(name).with_partitions(partitions)
    };
    let Some(asked) = asked else {
        return by_topic
            .into_iter()
            .map(|(name, all)| {
                topic(TopicName(name.to_owned().into()), all.into_values().collect())
            })
            .collect();
    };
    let topics = asked.iter().map(|(name, indexes)| {
        let none = |index| {
            OffsetFetchResponsePartitions::default()
                .with_partition_index(index)
                .with_committed_offset(-1)
        };
        let known = |index| by_topic.get(name.as_str())?.get(&index).cloned();
        topic(
            name.clone(),
            indexes.iter().map(|&index| known(index).unwrap_or_else(|| none(index))).collect(),
        )
    });
    topics.collect()
}
