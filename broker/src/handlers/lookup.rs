//! Finds the topics, replicas and brokers that a request names.

use std::sync::Arc;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::{self as kafka, TopicName};
use millrace_broker_runtime::ApiError;
use millrace_broker_runtime::replica::{LocalReplica, Replicas};
use millrace_ids::{BrokerId, LeaderEpoch, PartitionId};
use millrace_kafka_wire::request::TopicRef;
use millrace_kafka_wire::response::Endpoint;
use millrace_metadata::access::Operation;
use millrace_metadata::settings::check_topic_name;
use millrace_metadata::{Address, BrokerStatus, ClusterState, Topic};

use crate::auth::Caller;

/// No topic can have a longer name.
const MAX_RETAINED_NAME_BYTES: usize = 255;

pub(crate) fn topic<'a>(image: &'a ClusterState, topic: &TopicRef) -> Result<&'a Topic, Code> {
    match topic {
        TopicRef::Name(name) => topic_by_name(image, name),
        TopicRef::Id(id) => image.topic(*id).map(Arc::as_ref).ok_or(Code::UnknownTopicId),
    }
}

/// Only an authorized caller learns whether a name exists. Whether an id exists is no secret.
pub(crate) fn authorized_topic<'a>(
    image: &'a ClusterState,
    caller: &Caller,
    operation: Operation,
    requested: &TopicRef,
) -> Result<&'a Topic, Code> {
    let found = topic(image, requested);
    match requested {
        TopicRef::Name(name) => caller.authorize_topic(operation, name)?,
        TopicRef::Id(_) => caller.authorize_topic(operation, &found?.name)?,
    }
    found
}

pub(crate) fn topic_by_name<'a>(image: &'a ClusterState, name: &str) -> Result<&'a Topic, Code> {
    image.topic_by_name(name).map(Arc::as_ref).ok_or(Code::UnknownTopicOrPartition)
}

/// Returns the topic, if it has the partition `index`.
pub(crate) fn topic_with_partition<'a>(
    image: &'a ClusterState,
    name: &str,
    index: i32,
) -> Result<&'a Topic, Code> {
    let topic = topic_by_name(image, name)?;
    topic.partition(index).ok_or(Code::UnknownTopicOrPartition)?;
    Ok(topic)
}

/// This is for the APIs that give an invalid name another error than an unknown name.
pub(crate) fn topic_by_valid_name<'a>(
    image: &'a ClusterState,
    name: &str,
) -> Result<&'a Topic, ApiError> {
    check_name(name)?;
    topic_by_name(image, name)
        .map_err(|code| ApiError::new(code, format!("there is no topic {name:?}")))
}

pub(crate) fn check_name(name: &str) -> Result<(), ApiError> {
    check_topic_name(name).map_err(|error| ApiError::new(Code::InvalidTopicException, error))
}

pub(crate) fn replica(
    replicas: &Replicas,
    topic: Result<&Topic, Code>,
    index: i32,
) -> Result<Arc<LocalReplica>, Code> {
    let topic = topic?;
    topic.partition(index).ok_or(Code::UnknownTopicOrPartition)?;
    replicas.get(PartitionId { topic: topic.id, index }).ok_or(Code::NotLeaderOrFollower)
}

/// A client that does not know the leader epoch sends -1.
pub(crate) fn leader_epoch(epoch: i32) -> Option<LeaderEpoch> {
    (epoch != -1).then_some(LeaderEpoch(epoch))
}

/// Returns the partition's leader, for a client that has come to another broker (KIP-951).
pub(crate) fn current_leader(
    local_broker: BrokerId,
    replicas: &Replicas,
    image: &ClusterState,
    requested: &TopicRef,
    index: i32,
) -> Option<(BrokerId, LeaderEpoch)> {
    let topic = topic(image, requested).ok()?;
    let partition = topic.partition(index)?;
    let leader = partition.leader?;
    // The image may still name this broker after it has resigned.
    if leader == local_broker && !replica(replicas, Ok(topic), index).ok()?.is_leader() {
        return None;
    }
    Some((leader, partition.leader_epoch))
}

/// Returns where the caller reaches a broker, or `None` if the broker has no address on the caller's listener.
pub(crate) fn endpoint(
    image: &ClusterState,
    caller: &Caller,
    broker: BrokerId,
) -> Option<Endpoint> {
    let Address { host, port } =
        image.advertised_address(image.broker(broker)?, caller.listener_name())?.clone();
    Some(Endpoint { broker, host, port, rack: image.rack(broker).map(str::to_owned) })
}

/// This is like [`endpoint`], but also returns `None` for a dead broker.
pub(crate) fn live_endpoint(
    image: &ClusterState,
    caller: &Caller,
    broker: BrokerId,
) -> Option<Endpoint> {
    if image.broker(broker)?.status == BrokerStatus::Dead {
        return None;
    }
    endpoint(image, caller, broker)
}

/// Returns the broker that clients are told is the controller. Any broker forwards admin requests to the
/// coordinator.
pub(crate) fn controller_id(image: &ClusterState, caller: &Caller) -> kafka::BrokerId {
    let live = image.brokers().find(|broker| {
        broker.status == BrokerStatus::Live
            && image.advertised_address(broker, caller.listener_name()).is_some()
    });
    live.map_or(-1, |broker| broker.id.0).into()
}

/// Returns whether the reference is small enough to be kept beyond its request.
pub(crate) fn is_retainable(topic: &TopicRef) -> bool {
    !matches!(topic, TopicRef::Name(name) if name.len() > MAX_RETAINED_NAME_BYTES)
}

/// Copies the reference. A decoded name shares its request's buffer, and would keep it in memory.
pub(crate) fn detach(topic: &TopicRef) -> TopicRef {
    match topic {
        TopicRef::Name(name) => TopicRef::Name(TopicName(name.to_string().into())),
        TopicRef::Id(id) => TopicRef::Id(*id),
    }
}
