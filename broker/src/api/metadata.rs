//! Metadata, and the creation of topics that it may ask for.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::metadata_response::{
    MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic,
};
use kafka_protocol::messages::{self as kafka, MetadataRequest, MetadataResponse, TopicName};
use millrace_ids::{BrokerId, PartitionId, TopicId};
use millrace_kafka_wire::request::TopicRef;
use millrace_metadata::access::{CLUSTER_RESOURCE_NAME, Operation, ResourceKind};
use millrace_metadata::settings::{ClusterSettings, check_topic_name, is_internal_topic};
use millrace_metadata::{BrokerStatus, ClusterState, Partition, Topic};
use millrace_rpc::proto::NewTopic;
use uuid::Uuid;

use super::caller::Caller;
use super::{lookup, topics};
use crate::node::Node;

const FIRST_VERSION_WITH_LOOKUP_BY_ID: i16 = 12;

pub(super) async fn describe(
    node: &Arc<Node>,
    caller: &Caller,
    version: i16,
    request: MetadataRequest,
) -> MetadataResponse {
    // Version 0 has no null, and asks for all topics with an empty list.
    let asked = request.topics.filter(|topics| version > 0 || !topics.is_empty());
    let not_created = match &asked {
        Some(asked) if request.allow_auto_topic_creation => auto_create(node, caller, asked).await,
        _ => BTreeMap::new(),
    };
    await_verdict(node).await;
    let (state, now) = (node.state(), node.clock.now());
    let describe = |topic: &Topic| describe_topic(node, caller, &state, topic);
    let mut topics = match asked {
        None => state.topics().filter(|it| caller.sees(&it.name)).map(|it| describe(it)).collect(),
        Some(asked) => describe_asked(node, caller, &state, version, asked, &not_created),
    };
    if request.include_topic_authorized_operations {
        let denied = Code::TopicAuthorizationFailed.code();
        for topic in topics.iter_mut().filter(|it| it.error_code != denied) {
            if let Some(name) = &topic.name {
                topic.topic_authorized_operations = caller.operations(ResourceKind::Topic, name);
            }
        }
    }
    let listed = state.brokers().filter(|it| node.hang_up.is_listed(it, now));
    let brokers = listed.filter_map(|it| lookup::address(&state, caller, it.id)).map(|it| {
        MetadataResponseBroker::default()
            .with_node_id(it.broker.0.into())
            .with_host(it.host.into())
            .with_port(it.port.into())
            .with_rack(it.rack.map(Into::into))
    });
    let mut response = MetadataResponse::default()
        .with_brokers(brokers.collect())
        .with_cluster_id(state.id().map(|id| id.to_string().into()))
        .with_controller_id(controller(&state, caller))
        .with_topics(topics);
    if request.include_cluster_authorized_operations {
        response.cluster_authorized_operations =
            caller.operations(ResourceKind::Cluster, CLUSTER_RESOURCE_NAME);
    }
    response
}

async fn await_verdict(node: &Node) {
    let due_in = |state: &ClusterState| {
        state.brokers().find_map(|broker| node.hang_up.verdict_due(broker, node.clock.now()))
    };
    if let Some(due) = due_in(&node.state()) {
        let verdict = node.await_state(|state| due_in(state).is_none());
        _ = tokio::time::timeout_at(node.clock.instant(due), verdict).await;
    }
}

/// Returns what to say of each topic that was to be made, should it not be in the state afterwards.
async fn auto_create(
    node: &Node,
    caller: &Caller,
    asked: &[MetadataRequestTopic],
) -> BTreeMap<String, Code> {
    let state = node.state();
    let names = asked.iter().filter_map(|topic| Some(topic.name.as_ref()?.as_str()));
    let missing: BTreeSet<_> = names
        .filter(|name| {
            state.topic_by_name(name).is_none()
                && check_topic_name(name).is_ok()
                && caller.sees(name)
        })
        .collect();
    if missing.is_empty() || !ClusterSettings::resolve(state.spec()).auto_create_topics {
        return BTreeMap::new();
    }
    let new = missing.iter().map(|&name| {
        caller.on_new_topic(name)?;
        Ok(NewTopic { name: name.into(), ..NewTopic::default() })
    });
    let outcomes =
        topics::request_creation(node, new.collect(), false, topics::AUTO_CREATE_TIMEOUT).await;
    for (name, outcome) in missing.iter().zip(&outcomes) {
        caller.note_change(outcome, format_args!("created the topic {name:?}"));
    }
    let codes = outcomes.into_iter().map(|outcome| match outcome.map_err(|failure| failure.code) {
        Ok(_) | Err(Code::TopicAlreadyExists | Code::RequestTimedOut) => Code::LeaderNotAvailable,
        Err(code) => code,
    });
    missing.into_iter().map(str::to_owned).zip(codes).collect()
}

fn describe_asked(
    node: &Arc<Node>,
    caller: &Caller,
    state: &ClusterState,
    version: i16,
    asked: Vec<MetadataRequestTopic>,
    not_created: &BTreeMap<String, Code>,
) -> Vec<MetadataResponseTopic> {
    let mut seen = BTreeSet::new();
    let distinct = asked.into_iter().filter(|it| seen.insert((it.name.clone(), it.topic_id)));
    let described = distinct.map(|MetadataRequestTopic { name, topic_id, .. }| {
        let failed = MetadataResponseTopic::default().with_topic_id(topic_id);
        let (found, failed) = match name {
            _ if !topic_id.is_nil() && version >= FIRST_VERSION_WITH_LOOKUP_BY_ID => {
                let named = TopicRef::Id(TopicId(topic_id.as_u128()));
                (
                    lookup::allowed(state, caller, Operation::Describe, &named),
                    failed.with_name(None),
                )
            }
            Some(name) if topic_id.is_nil() => {
                let found =
                    state.topic_by_name(&name).map(Arc::as_ref).ok_or_else(
                        || match check_topic_name(&name) {
                            Ok(()) => *not_created
                                .get(name.as_str())
                                .unwrap_or(&Code::UnknownTopicOrPartition),
                            Err(_) => Code::InvalidTopicException,
                        },
                    );
                (
                    caller.on_topic(Operation::Describe, &name).and(found),
                    failed.with_name(Some(name)),
                )
            }
            name => (Err(Code::InvalidRequest), failed.with_name(Some(name.unwrap_or_default()))),
        };
        match found {
            Ok(topic) => describe_topic(node, caller, state, topic),
            Err(code) => failed.with_error_code(code.code()),
        }
    });
    described.collect()
}

fn describe_topic(
    node: &Arc<Node>,
    caller: &Caller,
    state: &ClusterState,
    topic: &Topic,
) -> MetadataResponseTopic {
    let partitions =
        topic.partitions_by_id().map(|(id, it)| describe_partition(node, caller, state, id, it));
    MetadataResponseTopic::default()
        .with_name(Some(TopicName(topic.name.to_string().into())))
        .with_topic_id(Uuid::from_u128(topic.id.0))
        .with_is_internal(is_internal_topic(&topic.name))
        .with_partitions(partitions.collect())
}

pub(super) fn describe_partition(
    node: &Arc<Node>,
    caller: &Caller,
    state: &ClusterState,
    id: PartitionId,
    partition: &Partition,
) -> MetadataResponsePartition {
    // A leader that is cut off has stopped serving, and must not draw clients back to itself.
    let is_cut_off = |leader| {
        leader == node.id
            && node.contact.is_declared_lost()
            && node.replica(id).is_some_and(|it| it.with(node, |it| it.serving(None).is_err()))
    };
    let has_address = |id| {
        state
            .broker(id)
            .is_some_and(|it| state.advertised_address(it, &caller.listener.name).is_some())
    };
    let leader = partition.leader.filter(|&leader| !is_cut_off(leader) && has_address(leader));
    let to_kafka = |broker: BrokerId| kafka::BrokerId(broker.0);
    let offline = partition.brokers().filter(|&broker| !is_up(state, broker));
    MetadataResponsePartition::default()
        .with_error_code(leader.map_or(Code::LeaderNotAvailable.code(), |_| 0))
        .with_partition_index(id.index)
        .with_leader_id(leader.map_or(kafka::BrokerId(-1), to_kafka))
        .with_leader_epoch(partition.leader_epoch.0)
        .with_replica_nodes(partition.brokers().map(to_kafka).collect())
        .with_isr_nodes(partition.isr.iter().copied().map(to_kafka).collect())
        .with_offline_replicas(offline.map(to_kafka).collect())
}

/// Any broker passes admin requests on to the coordinator.
pub(super) fn controller(state: &ClusterState, caller: &Caller) -> kafka::BrokerId {
    let live = state.brokers().find(|broker| {
        broker.status == BrokerStatus::Live
            && state.advertised_address(broker, &caller.listener.name).is_some()
    });
    live.map_or(-1, |broker| broker.id.0).into()
}

fn is_up(state: &ClusterState, id: BrokerId) -> bool {
    state.broker(id).is_some_and(|broker| broker.status != BrokerStatus::Dead)
}
