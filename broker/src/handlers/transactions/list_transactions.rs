//! ListTransactions.

use std::collections::BTreeSet;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::list_transactions_response::TransactionState;
use kafka_protocol::messages::{
    ListTransactionsRequest, ListTransactionsResponse, TransactionalId,
};
use millrace_broker_runtime::ApiError;
use millrace_broker_runtime::coordinator_runtime::{Access, CoordinatorError};
use millrace_kafka_wire::request::MAX_ELEMENTS;
use millrace_metadata::access::{Operation, ResourceKind};
use millrace_metadata::pattern::compile_full_match;
use millrace_transactions::TransactionMetadata;

use super::handlers::TransactionHandlers;
use crate::handlers::call::Call;

/// The states that a filter may name, as Kafka spells them. No transaction is ever in the last two.
const KNOWN_STATES: [&str; 8] = [
    "Empty",
    "Ongoing",
    "PrepareCommit",
    "PrepareAbort",
    "CompleteCommit",
    "CompleteAbort",
    "Dead",
    "PrepareEpochFence",
];

impl TransactionHandlers {
    pub(crate) async fn list_transactions(
        &self,
        call: Call<'_>,
        request: ListTransactionsRequest,
    ) -> ListTransactionsResponse {
        let pattern = match request.transactional_id_pattern.as_deref() {
            None | Some("") => None,
            Some(pattern) => match compile_full_match(pattern) {
                Ok(pattern) => Some(pattern),
                Err(_) => return error_response(Code::InvalidRegularExpression),
            },
        };
        let states: BTreeSet<_> = request.state_filters.into_iter().collect();
        let producer_ids: BTreeSet<i64> =
            request.producer_id_filters.iter().map(|id| id.0).take(MAX_ELEMENTS).collect();
        let now = self.clock.timestamp();
        let is_listed = |transactional_id: &str, transaction: &TransactionMetadata| {
            let start_ms = transaction.start_timestamp.map_or(-1, |start| start.0);
            (states.is_empty() || states.contains(transaction.state_name().as_bytes()))
                && (producer_ids.is_empty() || producer_ids.contains(&transaction.producer.id))
                && (request.duration_filter < 0 || now.0 - start_ms > request.duration_filter)
                && call.caller.is_allowed(
                    Operation::Describe,
                    ResourceKind::TransactionalId,
                    transactional_id,
                )
                && pattern
                    .as_ref()
                    .is_none_or(|pattern| pattern.is_match(transactional_id.as_bytes()))
        };

        let mut listed = Vec::new();
        for partition in self.transactions.coordinators.all() {
            let listing = partition.request("", Access::Any, |coordinator, _| {
                for (transactional_id, transaction) in coordinator.all() {
                    if is_listed(transactional_id, transaction) {
                        listed.push(encode_transaction(transactional_id, transaction));
                    }
                }
            });
            match listing.await {
                Ok(()) | Err(CoordinatorError::NotCoordinator) => {}
                Err(error) => return error_response(ApiError::from(error).code),
            }
        }
        let unknown_states =
            states.into_iter().filter(|state| !KNOWN_STATES.contains(&state.as_str()));
        ListTransactionsResponse::default()
            .with_transaction_states(listed)
            .with_unknown_state_filters(unknown_states.collect())
    }
}

fn encode_transaction(
    transactional_id: &str,
    transaction: &TransactionMetadata,
) -> TransactionState {
    TransactionState::default()
        .with_transactional_id(TransactionalId(transactional_id.to_owned().into()))
        .with_producer_id(transaction.producer.id.into())
        .with_transaction_state(transaction.state_name().into())
}

fn error_response(code: Code) -> ListTransactionsResponse {
    ListTransactionsResponse::default().with_error_code(code.code())
}
