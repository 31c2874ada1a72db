//! ElectLeaders. This API elects only preferred leaders, and never starts an unclean leader election.

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::elect_leaders_response::{PartitionResult, ReplicaElectionResult};
use kafka_protocol::messages::{ElectLeadersRequest, ElectLeadersResponse, TopicName};
use millrace_broker_runtime::ApiError;
use millrace_broker_runtime::coordinator::CoordinatorClient;
use millrace_ids::PartitionId;
use millrace_kafka_wire::request::MAX_ELEMENTS;
use millrace_metadata::ClusterState;
use millrace_metadata::access::Operation;
use millrace_rpc::proto::ElectPreferredRequest;

use super::handlers::TopicHandlers;
use crate::handlers::call::Call;
use crate::handlers::codes::code_and_message;
use crate::handlers::lookup;
use crate::handlers::timeouts::from_millis;

const PREFERRED: i8 = 0;
const UNCLEAN: i8 = 1;
const FIRST_VERSION_WITH_TOP_LEVEL_ERROR: i16 = 1;

impl TopicHandlers {
    pub(crate) async fn elect_leaders(
        &self,
        call: Call<'_>,
        request: ElectLeadersRequest,
    ) -> ElectLeadersResponse {
        let image = self.metadata.image();
        let election_type = request.election_type;
        let is_for_all_partitions = request.topic_partitions.is_none();
        let authorization = call.caller.authorize_cluster(Operation::Alter);
        let topics = match request.topic_partitions {
            Some(topics) => {
                topics.into_iter().map(|topic| (topic.topic, topic.partitions)).collect()
            }
            None if authorization.is_ok() => all_partitions(&image),
            None => Vec::new(),
        };
        let requested = topics
            .iter()
            .flat_map(|(name, indexes)| indexes.iter().map(move |&index| (name, index)));
        let partitions = requested.take(MAX_ELEMENTS).map(|(name, index)| {
            authorization?;
            check_election(&image, election_type, name, index).map(Into::into)
        });
        let send = |mut client: CoordinatorClient, partitions| async move {
            client.elect_preferred(ElectPreferredRequest { partitions }).await
        };
        let mut results = self
            .coordinator
            .forward(partitions.collect(), from_millis(request.timeout_ms), send)
            .await
            .into_iter();

        let topics = topics.into_iter().map(|(name, indexes)| {
            let mut partitions = Vec::new();
            for (index, result) in indexes.into_iter().zip(results.by_ref()) {
                call.caller.audit_change(
                    &result,
                    format_args!(
                        "elected the preferred leader of partition {index} of {:?}",
                        name.as_str()
                    ),
                );
                let (error_code, error_message) = code_and_message(&result);
                if is_for_all_partitions && error_code == Code::ElectionNotNeeded.code() {
                    continue;
                }
                partitions.push(
                    PartitionResult::default()
                        .with_partition_id(index)
                        .with_error_code(error_code)
                        .with_error_message(error_message),
                );
            }
            ReplicaElectionResult::default().with_topic(name).with_partition_result(partitions)
        });
        let error_code = match authorization {
            _ if call.version < FIRST_VERSION_WITH_TOP_LEVEL_ERROR => 0,
            Err(code) => code.code(),
            Ok(()) if matches!(election_type, PREFERRED | UNCLEAN) => 0,
            Ok(()) => Code::InvalidRequest.code(),
        };
        ElectLeadersResponse::default()
            .with_replica_election_results(topics.collect())
            .with_error_code(error_code)
    }
}

fn all_partitions(image: &ClusterState) -> Vec<(TopicName, Vec<i32>)> {
    let topics = image.topics().map(|topic| {
        let indexes = 0..topic.partitions.len() as i32;
        (TopicName(topic.name.to_string().into()), indexes.collect())
    });
    topics.collect()
}

/// Returns the partition, if the coordinator has anything to decide about it.
fn check_election(
    image: &ClusterState,
    election_type: i8,
    topic_name: &str,
    index: i32,
) -> Result<PartitionId, ApiError> {
    if !matches!(election_type, PREFERRED | UNCLEAN) {
        return Err(ApiError::new(Code::InvalidRequest, "the election type is unknown"));
    }
    let topic = lookup::topic_with_partition(image, topic_name, index)?;
    if election_type == PREFERRED {
        Ok(PartitionId { topic: topic.id, index })
    } else if topic.partitions[index as usize].leader.is_some() {
        Err(ApiError::new(Code::ElectionNotNeeded, "the partition has a leader"))
    } else {
        let message = "a replica that may lack committed records is never elected";
        Err(ApiError::new(Code::EligibleLeadersNotAvailable, message))
    }
}
