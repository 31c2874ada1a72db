//! EndTxn.

use kafka_protocol::messages::{EndTxnRequest, EndTxnResponse};
use millrace_broker_runtime::coordinator_runtime::Access;
use millrace_metadata::access::Operation;
use millrace_transactions::ProducerIdAndEpoch;

use super::fencing::error_code;
use super::handlers::TransactionHandlers;
use crate::handlers::call::Call;

const FIRST_VERSION_WITH_PRODUCER_FENCED: i16 = 2;
const FIRST_VERSION_WITH_EPOCH_BUMP: i16 = 5;

impl TransactionHandlers {
    /// Responds once the decision to commit or abort is itself committed. The markers are written afterwards.
    pub(crate) async fn end_txn(&self, call: Call<'_>, request: EndTxnRequest) -> EndTxnResponse {
        let transactional_id = request.transactional_id.as_str();
        if let Err(code) =
            call.caller.authorize_transactional_id(Operation::Write, transactional_id)
        {
            return EndTxnResponse::default().with_error_code(code.code());
        }
        let producer =
            ProducerIdAndEpoch { id: request.producer_id.0, epoch: request.producer_epoch };
        let is_commit = request.committed;
        let bumps_epoch = call.version >= FIRST_VERSION_WITH_EPOCH_BUMP;
        let end =
            self.transactions.request(transactional_id, Access::Write, |coordinator, context| {
                let issue_id = || self.producer_ids.issue();
                coordinator.handle_end_transaction(
                    transactional_id,
                    producer,
                    is_commit,
                    bumps_epoch,
                    issue_id,
                    context,
                )
            });
        let result = end.await;
        let error_code = error_code(&result, call.version >= FIRST_VERSION_WITH_PRODUCER_FENCED);
        let response = EndTxnResponse::default().with_error_code(error_code);
        match result {
            Ok(next) if bumps_epoch => {
                response.with_producer_id(next.id.into()).with_producer_epoch(next.epoch)
            }
            _ => response,
        }
    }
}
