//! DescribeCluster and DescribeLogDirs.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::describe_cluster_response::DescribeClusterBroker;
use kafka_protocol::messages::describe_log_dirs_response::{
    DescribeLogDirsPartition, DescribeLogDirsResult, DescribeLogDirsTopic,
};
use kafka_protocol::messages::{
    DescribeClusterRequest, DescribeClusterResponse, DescribeLogDirsRequest,
    DescribeLogDirsResponse, TopicName,
};
use millrace_ids::PartitionId;
use millrace_metadata::access::{CLUSTER_RESOURCE_NAME, Operation, ResourceKind};
use millrace_metadata::{BrokerStatus, DiskCondition};

use super::caller::Caller;
use super::{lookup, metadata};
use crate::capacity::measure_volume;
use crate::disk_health;
use crate::node::Node;

const BROKER_ENDPOINTS: i8 = 1;
const CONTROLLER_ENDPOINTS: i8 = 2;

pub(super) fn describe(
    node: &Node,
    caller: &Caller,
    request: &DescribeClusterRequest,
) -> DescribeClusterResponse {
    let (state, response) =
        (node.state(), DescribeClusterResponse::default().with_error_message(None));
    if request.endpoint_type != BROKER_ENDPOINTS {
        let code = match request.endpoint_type {
            CONTROLLER_ENDPOINTS => Code::MismatchedEndpointType,
            _ => Code::UnsupportedEndpointType,
        };
        return response
            .with_error_code(code.code())
            .with_error_message(Some("only brokers serve clients".into()));
    }
    let shown = state
        .brokers()
        .filter(|it| request.include_fenced_brokers || it.status != BrokerStatus::Dead);
    let brokers = shown.filter_map(|broker| {
        let at = lookup::address(&state, caller, broker.id)?;
        let described = DescribeClusterBroker::default()
            .with_broker_id(broker.id.0.into())
            .with_host(at.host.into())
            .with_port(at.port.into())
            .with_rack(at.rack.map(Into::into));
        Some(described.with_is_fenced(broker.status == BrokerStatus::Dead))
    });
    let operations = if request.include_cluster_authorized_operations {
        caller.operations(ResourceKind::Cluster, CLUSTER_RESOURCE_NAME)
    } else {
        i32::MIN
    };
    response
        .with_cluster_id(state.id().map(|id| id.to_string()).unwrap_or_default().into())
        .with_controller_id(metadata::controller(&state, caller))
        .with_brokers(brokers.collect())
        .with_cluster_authorized_operations(operations)
}

pub(super) async fn describe_log_dirs(
    node: &Arc<Node>,
    caller: &Caller,
    request: DescribeLogDirsRequest,
) -> DescribeLogDirsResponse {
    if let Err(code) = caller.on_cluster(Operation::Describe) {
        return DescribeLogDirsResponse::default().with_error_code(code.code());
    }
    let state = node.state();
    let asked = request.topics.map(|topics| {
        let known =
            topics.iter().filter_map(|it| Some((state.topic_by_name(&it.topic)?, &it.partitions)));
        let ids = known.flat_map(|(topic, indexes)| {
            indexes.iter().map(|&index| PartitionId { topic: topic.id, index })
        });
        ids.filter(|&id| state.partition(id).is_some()).collect::<BTreeSet<_>>()
    });
    let mut by_topic = BTreeMap::<&str, Vec<_>>::new();
    for hosted in node
        .all_replicas()
        .iter()
        .filter(|it| asked.as_ref().is_none_or(|ids| ids.contains(&it.id())))
    {
        let size_bytes = hosted.with(node, |replica| replica.log().map(|log| log.size_bytes()));
        if let Some((topic, size_bytes)) = state.topic(hosted.id().topic).zip(size_bytes) {
            let partition =
                DescribeLogDirsPartition::default().with_partition_index(hosted.id().index);
            by_topic
                .entry(&topic.name)
                .or_default()
                .push(partition.with_partition_size(size_bytes as i64));
        }
    }
    let topics = by_topic.into_iter().map(|(name, mut partitions)| {
        partitions.sort_by_key(|partition| partition.partition_index);
        DescribeLogDirsTopic::default()
            .with_name(TopicName(name.to_owned().into()))
            .with_partitions(partitions)
    });
    let path = std::path::absolute(node.volume.path()).unwrap_or_default();
    let mut folder = DescribeLogDirsResult::default()
        .with_log_dir(path.to_string_lossy().into_owned().into())
        .with_topics(topics.collect());
    if let Some((total_bytes, free_bytes)) = measure_volume(node).await {
        // A full volume still has a little free space, which records cannot have.
        let usable_bytes = match disk_health::report(node).condition() {
            DiskCondition::Full | DiskCondition::Failing => 0,
            DiskCondition::Healthy | DiskCondition::Slow => free_bytes,
        };
        (folder.total_bytes, folder.usable_bytes) = (total_bytes as i64, usable_bytes as i64);
    }
    DescribeLogDirsResponse::default().with_results(vec![folder])
}
