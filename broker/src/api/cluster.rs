//! DescribeCluster, DescribeLogDirs and ElectLeaders.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::describe_cluster_response::DescribeClusterBroker;
use kafka_protocol::messages::describe_log_dirs_response::{
    DescribeLogDirsPartition, DescribeLogDirsResult, DescribeLogDirsTopic,
};
use kafka_protocol::messages::elect_leaders_response::{PartitionResult, ReplicaElectionResult};
use kafka_protocol::messages::{
    DescribeClusterRequest, DescribeClusterResponse, DescribeLogDirsRequest,
    DescribeLogDirsResponse, ElectLeadersRequest, ElectLeadersResponse, TopicName,
};
use millrace_cluster::access::{CLUSTER_NAME, Operation, ResourceKind};
use millrace_cluster::{BrokerStatus, ClusterState, PartitionId};
use millrace_rpc::proto::ElectPreferredRequest;
use millrace_wire::request::MAX_ELEMENTS;

use super::caller::Caller;
use super::codes::{Failure, error_of};
use super::forward::forward;
use super::{lookup, metadata, millis};
use crate::capacity::measure_volume;
use crate::control::Client;
use crate::node::Node;

const BROKER_ENDPOINTS: i8 = 1;
const CONTROLLER_ENDPOINTS: i8 = 2;
const PREFERRED: i8 = 0;
const UNCLEAN: i8 = 1;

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
        caller.operations(ResourceKind::Cluster, CLUSTER_NAME)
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
            topics.iter().filter_map(|it| Some((state.topic_named(&it.topic)?, &it.partitions)));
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
        (folder.total_bytes, folder.usable_bytes) = (total_bytes as i64, free_bytes as i64);
    }
    DescribeLogDirsResponse::default().with_results(vec![folder])
}

pub(super) async fn elect(
    node: &Node,
    caller: &Caller,
    version: i16,
    request: ElectLeadersRequest,
) -> ElectLeadersResponse {
    let (state, kind, is_for_all) =
        (node.state(), request.election_type, request.topic_partitions.is_none());
    let admitted = caller.on_cluster(Operation::Alter);
    let topics: Vec<(TopicName, Vec<i32>)> = match request.topic_partitions {
        Some(asked) => asked.into_iter().map(|it| (it.topic, it.partitions)).collect(),
        None if admitted.is_err() => Vec::new(),
        None => state
            .topics()
            .map(|it| {
                (TopicName(it.name.to_string().into()), (0..it.partitions.len() as i32).collect())
            })
            .collect(),
    };
    let all =
        topics.iter().flat_map(|(name, indexes)| indexes.iter().map(move |&index| (name, index)));
    let asked = all.take(MAX_ELEMENTS).map(|(name, index)| {
        admitted?;
        candidate(&state, kind, name, index).map(Into::into)
    });
    let call = |mut client: Client, partitions| async move {
        client.elect_preferred(ElectPreferredRequest { partitions }).await
    };
    let mut outcomes =
        forward(node, asked.collect(), millis(request.timeout_ms), call).await.into_iter();
    let results = topics.into_iter().map(|(name, indexes)| {
        let results = indexes.into_iter().zip(outcomes.by_ref()).map(|(index, outcome)| {
            caller.note_change(
                &outcome,
                format_args!("elected the preferred leader of partition {index} of {:?}", &**name),
            );
            let (code, message) = error_of(&outcome);
            PartitionResult::default()
                .with_partition_id(index)
                .with_error_code(code)
                .with_error_message(message)
        });
        let results =
            results.filter(|it| !is_for_all || it.error_code != Code::ElectionNotNeeded.code());
        ReplicaElectionResult::default().with_partition_result(results.collect()).with_topic(name)
    });
    let is_known = [PREFERRED, UNCLEAN].contains(&kind);
    let refusal = admitted.err().or((!is_known).then_some(Code::InvalidRequest));
    ElectLeadersResponse::default()
        .with_replica_election_results(results.collect())
        .with_error_code(refusal.filter(|_| version > 0).map_or(0, |it| it.code()))
}

/// The partition, if the coordinator has anything to decide about it.
fn candidate(
    state: &ClusterState,
    kind: i8,
    name: &str,
    index: i32,
) -> Result<PartitionId, Failure> {
    let topic = lookup::named(state, name).ok().filter(|it| it.partition(index).is_some());
    let topic = topic.ok_or(Code::UnknownTopicOrPartition);
    let (code, message) = match (kind, topic) {
        (PREFERRED, topic) => return Ok(PartitionId { topic: topic?.id, index }),
        (UNCLEAN, Ok(topic)) if topic.partitions[index as usize].leader.is_some() => {
            (Code::ElectionNotNeeded, "the partition has a leader")
        }
        (UNCLEAN, topic) => topic.map(|_| {
            (
                Code::EligibleLeadersNotAvailable,
                "a replica that may lack committed records is never elected",
            )
        })?,
        _ => (Code::InvalidRequest, "the type of election is unknown"),
    };
    Err(Failure::new(code, message))
}
