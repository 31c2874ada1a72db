//! ElectLeaders.

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::elect_leaders_response::{PartitionResult, ReplicaElectionResult};
use kafka_protocol::messages::{ElectLeadersRequest, ElectLeadersResponse, TopicName};
use millrace_ids::PartitionId;
use millrace_kafka_wire::request::MAX_ELEMENTS;
use millrace_metadata::ClusterState;
use millrace_metadata::access::Operation;
use millrace_rpc::proto::ElectPreferredRequest;

use super::caller::Caller;
use super::codes::{Failure, error_of};
use super::forward::forward;
use super::{lookup, millis};
use crate::control::Client;
use crate::node::Node;

const PREFERRED: i8 = 0;
const UNCLEAN: i8 = 1;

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
    let topic = lookup::with_partition(state, name, index);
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
