//! CreatePartitions.

use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::create_partitions_response::CreatePartitionsTopicResult;
use kafka_protocol::messages::{CreatePartitionsRequest, CreatePartitionsResponse};
use millrace_broker_runtime::ApiError;
use millrace_broker_runtime::coordinator::CoordinatorClient;
use millrace_metadata::ClusterState;
use millrace_metadata::access::Operation;
use millrace_rpc::proto::AlterTopicsRequest;
use millrace_rpc::proto::alter_topics_request::alteration::Change;
use millrace_rpc::proto::alter_topics_request::{Alteration, Grow};
use millrace_rpc::proto::new_topic::Replicas;

use super::handlers::TopicHandlers;
use crate::auth::Caller;
use crate::handlers::call::Call;
use crate::handlers::codes::code_and_message;
use crate::handlers::duplicates::{deduplicate, duplicate_topic_error};
use crate::handlers::lookup;
use crate::handlers::timeouts::from_millis;

impl TopicHandlers {
    pub(crate) async fn create_partitions(
        &self,
        call: Call<'_>,
        request: CreatePartitionsRequest,
    ) -> CreatePartitionsResponse {
        let image = self.metadata.image();
        let validate_only = request.validate_only;
        let topics = deduplicate(request.topics, |topic| topic.name.clone());
        let alterations = topics.iter().map(|(topic, is_duplicate)| {
            if *is_duplicate {
                Err(duplicate_topic_error())
            } else {
                check_topic(&image, call.caller, topic)
            }
        });
        let send = |mut client: CoordinatorClient, alterations| async move {
            client.alter_topics(AlterTopicsRequest { alterations, validate_only }).await
        };
        let results = self
            .coordinator
            .forward(alterations.collect(), from_millis(request.timeout_ms), send)
            .await;
        let results = topics.into_iter().zip(results).map(|((topic, _), result)| {
            if !validate_only {
                let (name, count) = (topic.name.as_str(), topic.count);
                call.caller.audit_change(
                    &result,
                    format_args!("grew the topic {name:?} to {count} partitions"),
                );
            }
            let (error_code, error_message) = code_and_message(&result);
            CreatePartitionsTopicResult::default()
                .with_name(topic.name)
                .with_error_code(error_code)
                .with_error_message(error_message)
        });
        CreatePartitionsResponse::default().with_results(results.collect())
    }
}

fn check_topic(
    image: &ClusterState,
    caller: &Caller,
    requested: &CreatePartitionsTopic,
) -> Result<Alteration, ApiError> {
    caller.authorize_topic(Operation::Alter, &requested.name)?;
    let topic = lookup::topic_by_name(image, &requested.name)?;
    let assignments = requested.assignments.iter().flatten().map(|assignment| Replicas {
        brokers: assignment.broker_ids.iter().map(|broker| broker.0).collect(),
    });
    let grow = Grow {
        partitions: requested.count,
        is_assigned: requested.assignments.is_some(),
        assignments: assignments.collect(),
    };
    Ok(Alteration { topic: Some(topic.id.into()), change: Some(Change::Grow(grow)) })
}
