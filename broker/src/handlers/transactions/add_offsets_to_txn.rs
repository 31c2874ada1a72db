//! AddOffsetsToTxn: adds a group's partition of `__consumer_offsets` to a transaction.

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::{AddOffsetsToTxnRequest, AddOffsetsToTxnResponse};
use millrace_broker_runtime::ApiError;
use millrace_broker_runtime::coordinator_runtime::{Access, partition_for_key};
use millrace_metadata::access::Operation;
use millrace_metadata::settings::OFFSETS_TOPIC;
use millrace_transactions::ProducerIdAndEpoch;

use super::fencing::error_code;
use super::handlers::TransactionHandlers;
use crate::auth::Caller;
use crate::handlers::call::Call;

const FIRST_VERSION_WITH_PRODUCER_FENCED: i16 = 2;

impl TransactionHandlers {
    pub(crate) async fn add_offsets_to_txn(
        &self,
        call: Call<'_>,
        request: AddOffsetsToTxnRequest,
    ) -> AddOffsetsToTxnResponse {
        let result = self.add_offsets_partition(call.caller, &request).await;
        let error_code = error_code(&result, call.version >= FIRST_VERSION_WITH_PRODUCER_FENCED);
        AddOffsetsToTxnResponse::default().with_error_code(error_code)
    }

    async fn add_offsets_partition(
        &self,
        caller: &Caller,
        request: &AddOffsetsToTxnRequest,
    ) -> Result<(), ApiError> {
        let transactional_id = request.transactional_id.as_str();
        caller.authorize_transactional_id(Operation::Write, transactional_id)?;
        caller.authorize_group(Operation::Read, &request.group_id)?;
        self.coordinator.ensure_internal_topic(OFFSETS_TOPIC).await;
        let partition = partition_for_key(&self.metadata.image(), OFFSETS_TOPIC, &request.group_id)
            .ok_or(Code::CoordinatorNotAvailable)?;
        let producer =
            ProducerIdAndEpoch { id: request.producer_id.0, epoch: request.producer_epoch };
        let addition =
            self.transactions.request(transactional_id, Access::Write, |coordinator, context| {
                coordinator.handle_add_partitions(transactional_id, producer, &[partition], context)
            });
        addition.await
    }
}
