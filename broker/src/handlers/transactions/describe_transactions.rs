//! DescribeTransactions.

use std::collections::BTreeMap;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::describe_transactions_response::{TopicData, TransactionState};
use kafka_protocol::messages::{
    DescribeTransactionsRequest, DescribeTransactionsResponse, TopicName,
};
use millrace_broker_runtime::ApiError;
use millrace_broker_runtime::coordinator_runtime::Access;
use millrace_metadata::ClusterState;
use millrace_metadata::access::Operation;
use millrace_transactions::TransactionMetadata;

use super::handlers::TransactionHandlers;
use crate::auth::Caller;
use crate::handlers::call::Call;
use crate::handlers::duplicates::deduplicate;

impl TransactionHandlers {
    pub(crate) async fn describe_transactions(
        &self,
        call: Call<'_>,
        request: DescribeTransactionsRequest,
    ) -> DescribeTransactionsResponse {
        let mut states = Vec::new();
        for (transactional_id, _) in deduplicate(request.transactional_ids, Clone::clone) {
            let state = match self.find_transaction(call.caller, &transactional_id).await {
                Ok(transaction) => {
                    encode_transaction(&self.metadata.image(), call.caller, &transaction)
                }
                Err(error) => TransactionState::default().with_error_code(error.code.code()),
            };
            states.push(state.with_transactional_id(transactional_id));
        }
        DescribeTransactionsResponse::default().with_transaction_states(states)
    }

    async fn find_transaction(
        &self,
        caller: &Caller,
        transactional_id: &str,
    ) -> Result<TransactionMetadata, ApiError> {
        caller.authorize_transactional_id(Operation::Describe, transactional_id)?;
        let transaction =
            self.transactions.request(transactional_id, Access::Any, |coordinator, _| {
                Ok(coordinator.get(transactional_id).cloned())
            });
        Ok(transaction.await?.ok_or(Code::TransactionalIdNotFound)?)
    }
}

/// Leaves out the topics that the caller may not describe.
fn encode_transaction(
    image: &ClusterState,
    caller: &Caller,
    transaction: &TransactionMetadata,
) -> TransactionState {
    let mut indexes_by_topic = BTreeMap::<&str, Vec<i32>>::new();
    for partition in &transaction.partitions {
        if let Some(topic) = image.topic(partition.topic) {
            indexes_by_topic.entry(&topic.name).or_default().push(partition.index);
        }
    }
    indexes_by_topic.retain(|name, _| caller.can_describe_topic(name));
    let topics = indexes_by_topic.into_iter().map(|(name, indexes)| {
        TopicData::default().with_topic(TopicName(name.to_owned().into())).with_partitions(indexes)
    });
    TransactionState::default()
        .with_transaction_state(transaction.state_name().into())
        .with_transaction_timeout_ms(transaction.timeout_ms)
        .with_transaction_start_time_ms(transaction.start_timestamp.map_or(-1, |start| start.0))
        .with_producer_id(transaction.producer.id.into())
        .with_producer_epoch(transaction.producer.epoch)
        .with_topics(topics.collect())
}
