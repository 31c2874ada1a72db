//! From the names in a request to topics and replicas.

use std::sync::Arc;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::TopicName;
use millrace_ids::{BrokerId, LeaderEpoch, PartitionId};
use millrace_kafka_wire::request::TopicRef;
use millrace_kafka_wire::response::Endpoint;
use millrace_metadata::access::Operation;
use millrace_metadata::settings::check_topic_name;
use millrace_metadata::{Address, BrokerStatus, ClusterState, Topic};

use super::caller::Caller;
use super::codes::Failure;
use crate::hosted::Hosted;
use crate::node::Node;

pub(super) fn topic<'a>(state: &'a ClusterState, named: &TopicRef) -> Result<&'a Topic, Code> {
    let found = match named {
        TopicRef::Name(name) => state.topic_by_name(name).ok_or(Code::UnknownTopicOrPartition),
        TopicRef::Id(id) => state.topic(*id).ok_or(Code::UnknownTopicId),
    };
    found.map(Arc::as_ref)
}

/// Whether a topic exists is told only to those who are allowed. Its id is no secret.
pub(super) fn allowed<'a>(
    state: &'a ClusterState,
    caller: &Caller,
    operation: Operation,
    named: &TopicRef,
) -> Result<&'a Topic, Code> {
    let found = topic(state, named);
    match named {
        TopicRef::Name(name) => caller.on_topic(operation, name)?,
        TopicRef::Id(_) => caller.on_topic(operation, &found?.name)?,
    }
    found
}

pub(super) fn replica(
    node: &Node,
    topic: Result<&Topic, Code>,
    index: i32,
) -> Result<Arc<Hosted>, Code> {
    let topic = topic?;
    topic.partition(index).ok_or(Code::UnknownTopicOrPartition)?;
    node.replica(PartitionId { topic: topic.id, index }).ok_or(Code::NotLeaderOrFollower)
}

/// A client that does not know the epoch sends -1.
pub(super) fn stated_epoch(epoch: i32) -> Option<LeaderEpoch> {
    (epoch != -1).then_some(LeaderEpoch(epoch))
}

pub(super) fn named<'a>(state: &'a ClusterState, name: &str) -> Result<&'a Topic, Code> {
    state.topic_by_name(name).map(Arc::as_ref).ok_or(Code::UnknownTopicOrPartition)
}

/// The topic, if it has this partition.
pub(super) fn with_partition<'a>(
    state: &'a ClusterState,
    name: &str,
    index: i32,
) -> Result<&'a Topic, Code> {
    let topic = named(state, name)?;
    topic.partition(index).map(|_| topic).ok_or(Code::UnknownTopicOrPartition)
}

/// For the APIs that tell a name that no topic can have from one that none has.
pub(super) fn validly_named<'a>(state: &'a ClusterState, name: &str) -> Result<&'a Topic, Failure> {
    check_name(name)?;
    named(state, name).map_err(|code| Failure::new(code, format!("there is no topic {name:?}")))
}

pub(super) fn check_name(name: &str) -> Result<(), Failure> {
    check_topic_name(name).map_err(|error| Failure::new(Code::InvalidTopicException, error))
}

/// Where the caller reaches a broker that is not dead.
pub(super) fn endpoint(
    state: &ClusterState,
    caller: &Caller,
    broker: BrokerId,
) -> Option<Endpoint> {
    state.broker(broker).filter(|it| it.status != BrokerStatus::Dead)?;
    address(state, caller, broker)
}

/// `None` if the broker lacks the caller's listener, or an address for it.
pub(super) fn address(state: &ClusterState, caller: &Caller, broker: BrokerId) -> Option<Endpoint> {
    let Address { host, port } =
        state.advertised_address(state.broker(broker)?, &caller.listener.name)?.clone();
    Some(Endpoint { broker, host, port, rack: state.rack(broker).map(str::to_owned) })
}

/// Who leads a partition, for a client that has come to another broker (KIP-951).
pub(super) fn leader(
    node: &Node,
    state: &ClusterState,
    named: &TopicRef,
    index: i32,
) -> Option<(BrokerId, LeaderEpoch)> {
    let partition = topic(state, named).ok()?.partition(index)?;
    // This broker's copy of the state may still name it, though it has stepped down.
    let leads_here = || replica(node, topic(state, named), index).is_ok_and(|it| it.is_leading());
    Some((partition.leader.filter(|&it| it != node.id || leads_here())?, partition.leader_epoch))
}

/// Whether it may be kept beyond its request. No topic can have a longer name.
pub(super) fn is_small(topic: &TopicRef) -> bool {
    !matches!(topic, TopicRef::Name(name) if name.len() > 255)
}

/// A name as parsed shares its request's buffer, and would keep it in memory.
pub(super) fn detach(topic: &TopicRef) -> TopicRef {
    match topic {
        TopicRef::Name(name) => TopicRef::Name(TopicName(name.to_string().into())),
        TopicRef::Id(id) => TopicRef::Id(*id),
    }
}
