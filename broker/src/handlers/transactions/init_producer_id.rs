//! InitProducerId.

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::{InitProducerIdRequest, InitProducerIdResponse, ProducerId};
use millrace_broker_runtime::ApiError;
use millrace_broker_runtime::coordinator_runtime::{Access, CoordinatorError};
use millrace_metadata::access::{Operation, ResourceKind};
use millrace_metadata::settings::ClusterSettings;
use millrace_transactions::{ProducerIdAndEpoch, TransactionCoordinator};

use super::fencing::error_code;
use super::handlers::TransactionHandlers;
use crate::auth::Caller;
use crate::handlers::call::Call;
use crate::handlers::timeouts::from_millis;

const FIRST_VERSION_WITH_PRODUCER_FENCED: i16 = 4;
const NO_PRODUCER: ProducerIdAndEpoch = ProducerIdAndEpoch { id: -1, epoch: -1 };
const MAX_ID_BYTES: usize = 1024;
/// The most transactional ids in one partition of `__transaction_state`.
const MAX_IDS: usize = 100_000;

impl TransactionHandlers {
    pub(crate) async fn init_producer_id(
        &self,
        call: Call<'_>,
        request: InitProducerIdRequest,
    ) -> InitProducerIdResponse {
        let result = self.init_producer(call.caller, &request).await;
        let error_code = error_code(&result, call.version >= FIRST_VERSION_WITH_PRODUCER_FENCED);
        let producer = result.unwrap_or(NO_PRODUCER);
        InitProducerIdResponse::default()
            .with_error_code(error_code)
            .with_producer_id(ProducerId(producer.id))
            .with_producer_epoch(producer.epoch)
    }

    /// As in Kafka, a producer that asks again gets a new id. Only a transactional producer keeps its own.
    async fn init_producer(
        &self,
        caller: &Caller,
        request: &InitProducerIdRequest,
    ) -> Result<ProducerIdAndEpoch, ApiError> {
        match &request.transactional_id {
            Some(transactional_id) => {
                caller.authorize_transactional_id(Operation::Write, transactional_id)?
            }
            None => authorize_idempotent_write(caller)?,
        }
        let current = match (request.producer_id.0, request.producer_epoch) {
            (-1, -1) => None,
            (-1, _) | (_, -1) => return Err(Code::InvalidRequest.into()),
            (id, epoch) => Some(ProducerIdAndEpoch { id, epoch }),
        };
        let Some(transactional_id) = &request.transactional_id else {
            let id = self.producer_ids.issue().ok_or(Code::CoordinatorLoadInProgress)?;
            return Ok(ProducerIdAndEpoch { id, epoch: 0 });
        };
        self.check_id_limits(transactional_id).await?;

        let timeout_ms = request.transaction_timeout_ms;
        let max_timeout =
            ClusterSettings::resolve(self.metadata.image().spec()).transaction_max_timeout;
        // An empty id has its own error, which takes precedence.
        if !transactional_id.is_empty()
            && (timeout_ms <= 0 || from_millis(timeout_ms) > max_timeout)
        {
            return Err(Code::InvalidTransactionTimeout.into());
        }
        let init =
            self.transactions.request(transactional_id, Access::Write, |coordinator, context| {
                let issue_id = || self.producer_ids.issue();
                coordinator.handle_init_producer_id(
                    transactional_id,
                    current,
                    timeout_ms,
                    issue_id,
                    context,
                )
            });
        init.await
    }

    /// A request that has come to the wrong broker passes, so that its errors are found in Kafka's order.
    async fn check_id_limits(&self, transactional_id: &str) -> Result<(), ApiError> {
        let Ok(partition) = self.transactions.coordinators.for_key(transactional_id) else {
            return Ok(());
        };
        let check = partition.request(transactional_id, Access::Any, |coordinator, _| {
            check_limits(coordinator, transactional_id)
        });
        match check.await {
            Ok(Ok(())) | Err(CoordinatorError::NotCoordinator) => Ok(()),
            Ok(Err(code)) => {
                tracing::warn!(
                    "rejecting a transactional id: a transaction coordinator stores at most {MAX_IDS} ids, \
                     each of at most {MAX_ID_BYTES} bytes"
                );
                Err(code.into())
            }
            Err(error) => Err(error.into()),
        }
    }
}

/// A caller that may write to any topic needs no ACL on the cluster.
fn authorize_idempotent_write(caller: &Caller) -> Result<(), Code> {
    if caller.acls().is_none_or(|acls| acls.allows_any(Operation::Write, ResourceKind::Topic)) {
        return Ok(());
    }
    caller.authorize_cluster(Operation::IdempotentWrite)
}

fn check_limits(coordinator: &TransactionCoordinator, transactional_id: &str) -> Result<(), Code> {
    match coordinator.get(transactional_id) {
        None if transactional_id.len() > MAX_ID_BYTES => Err(Code::InvalidRequest),
        None if coordinator.all().size_hint().0 >= MAX_IDS => Err(Code::PolicyViolation),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use millrace_transactions::TransactionContext;

    use super::*;

    #[test]
    fn a_full_coordinator_serves_only_the_ids_that_it_has() {
        let mut coordinator = TransactionCoordinator::default();
        let context = TransactionContext::unlimited(Default::default(), Default::default());
        assert_eq!(
            check_limits(&coordinator, &"t".repeat(MAX_ID_BYTES + 1)),
            Err(Code::InvalidRequest)
        );
        for id in (0..MAX_IDS).map(|number| number.to_string()) {
            assert_eq!(check_limits(&coordinator, &id), Ok(()));
            coordinator.handle_init_producer_id(&id, None, 1000, || Some(1), context).unwrap();
        }
        assert_eq!(check_limits(&coordinator, "new"), Err(Code::PolicyViolation));
        assert_eq!(check_limits(&coordinator, "0"), Ok(()));
    }
}
