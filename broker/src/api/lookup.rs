//! From the names in a request to topics and replicas.

use std::sync::Arc;

use kafka_protocol::ResponseError as Code;
use millrace_cluster::{ClusterState, LeaderEpoch, PartitionId, Topic};
use millrace_wire::request::TopicRef;

use crate::hosted::Hosted;
use crate::node::Node;

pub(super) fn topic<'a>(state: &'a ClusterState, named: &TopicRef) -> Result<&'a Topic, Code> {
    let found = match named {
        TopicRef::Name(name) => state.topic_named(name).ok_or(Code::UnknownTopicOrPartition),
        TopicRef::Id(id) => state.topic(*id).ok_or(Code::UnknownTopicId),
    };
    found.map(Arc::as_ref)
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
