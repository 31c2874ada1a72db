//! Fits the transaction coordinator's state machine into the coordinator runtime, and completes its transactions.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::ResponseError as Code;
use millrace_groups::{CoordinatorRecord, GroupContext, MemoryHeadroom};
use millrace_ids::{Moment, Offset};
use millrace_kafka_wire::batch::{Record, TransactionMarker};
use millrace_metadata::ClusterTime;
use millrace_metadata::settings::{ClusterSettings, TRANSACTIONS_TOPIC};
use millrace_runtime::{Runtime, TaskScope};
use millrace_transactions::{
    Effect, PendingMarkers, TransactionContext, TransactionCoordinator, TransactionError,
};

use super::hold::MarkerHold;
use super::markers::MarkerWriter;
use crate::api_error::ApiError;
use crate::coordinator_runtime::{
    Access, AfterWriteHandler, CoordinatorPartition, CoordinatorRuntime, CoordinatorStateMachine,
    CoordinatorWrite,
};
use crate::producer_ids::ProducerIds;

const MARKER_RETRY_PAUSE: Duration = Duration::from_millis(100);
/// A timer that could not do its work is due again at once, and must not spin.
const MIN_TIMER_INTERVAL: Duration = Duration::from_millis(1);
/// The markers of a producer's last transaction mostly take one round trip, far less than a client's backoff.
const CONCURRENT_TRANSACTION_PAUSES_MS: [u64; 12] = [1, 1, 2, 2, 4, 8, 16, 32, 64, 128, 256, 512];

pub type TransactionCoordinators = CoordinatorRuntime<TransactionCoordinator>;

pub fn transaction_context(context: GroupContext<'_>) -> TransactionContext {
    let MemoryHeadroom { admits_new, free_bytes } = context.headroom;
    let time = ClusterTime { earliest: context.earliest, latest: context.latest };
    let first_producer_id = context.state.restore_state().first_producer_id;
    TransactionContext { now: context.now, time, admits_new, free_bytes, first_producer_id }
}

impl CoordinatorStateMachine for TransactionCoordinator {
    const TOPIC: &str = TRANSACTIONS_TOPIC;
    type Loader = TransactionCoordinator;
    type AfterWrite = Option<PendingMarkers>;

    fn replay(loader: &mut Self, record: &Record<'_>, _: Option<i64>) -> Result<(), impl Display> {
        loader.replay(record.key.unwrap_or_default(), record.value)
    }

    fn replay_truncation(loader: &mut Self) {
        loader.replay_truncation();
    }

    fn finish_loading(mut loader: Self, context: GroupContext<'_>) -> Self {
        loader.handle_loaded(transaction_context(context));
        loader
    }

    fn size_bytes(&self) -> usize {
        TransactionCoordinator::size_bytes(self)
    }

    fn next_timer(&self, context: GroupContext<'_>) -> Moment {
        TransactionCoordinator::next_timer(self).max(context.now + MIN_TIMER_INTERVAL)
    }

    fn handle_timer(&mut self, producer_ids: &ProducerIds, context: GroupContext<'_>) {
        let expiration = ClusterSettings::resolve(context.state.spec()).transactional_id_expiration;
        TransactionCoordinator::handle_timer(
            self,
            transaction_context(context),
            expiration,
            || producer_ids.issue(),
        );
    }

    fn poll_write(&mut self) -> Option<CoordinatorWrite<Option<PendingMarkers>>> {
        let (key, records, after_write) = match self.poll_effect()? {
            Effect::Store(id, value) => {
                (id.clone(), vec![CoordinatorRecord { key: id.into_bytes(), value }], None)
            }
            Effect::WriteMarkers(pending) => {
                (pending.transactional_id.clone(), Vec::new(), Some(pending))
            }
        };
        Some(CoordinatorWrite { key, producer: None, records, after_write })
    }
}

/// Sends requests to this broker's transaction coordinators.
#[derive(Clone, Debug)]
pub struct TransactionRequests {
    pub(crate) runtime: Arc<dyn Runtime>,
    pub coordinators: Arc<TransactionCoordinators>,
}

impl TransactionRequests {
    /// Sends a request to the coordinator of `transactional_id`, and waits until what it depends on is committed.
    /// While the id's last transaction is still ending, the request is repeated.
    pub async fn request<T>(
        &self,
        transactional_id: &str,
        access: Access,
        request: impl Fn(&mut TransactionCoordinator, TransactionContext) -> Result<T, TransactionError>,
    ) -> Result<T, ApiError> {
        if transactional_id.is_empty() {
            return Err(ApiError::new(Code::InvalidRequest, "a transactional id cannot be empty"));
        }
        let mut pauses_ms = CONCURRENT_TRANSACTION_PAUSES_MS.into_iter();
        loop {
            let partition = self.coordinators.for_key(transactional_id)?;
            let attempt = partition.request(transactional_id, access, |coordinator, context| {
                request(coordinator, transaction_context(context))
            });
            let outcome = attempt.await?;
            match pauses_ms.next() {
                Some(pause_ms)
                    if matches!(outcome, Err(TransactionError::ConcurrentTransactions)) =>
                {
                    self.runtime.sleep(Duration::from_millis(pause_ms)).await;
                }
                _ => return Ok(outcome?),
            }
        }
    }
}

/// Writes a transaction's markers, once the decision to commit or abort is itself committed.
#[derive(Clone, Debug)]
pub(crate) struct TransactionFinisher {
    pub(crate) writer: Arc<MarkerWriter>,
    pub(crate) hold: Arc<MarkerHold>,
}

impl AfterWriteHandler<TransactionCoordinator> for TransactionFinisher {
    fn handle(
        &self,
        pending: Option<PendingMarkers>,
        partition: &Arc<CoordinatorPartition<TransactionCoordinator>>,
        scope: &TaskScope,
        _: Offset,
    ) {
        if let Some(pending) = pending {
            scope.spawn(finish(self.clone(), partition.clone(), scope.clone(), pending));
        }
    }
}

/// Tries until every marker is committed.
async fn finish(
    TransactionFinisher { writer, hold }: TransactionFinisher,
    partition: Arc<CoordinatorPartition<TransactionCoordinator>>,
    scope: TaskScope,
    pending: PendingMarkers,
) {
    let marker = TransactionMarker {
        producer_id: pending.producer.id,
        producer_epoch: pending.producer.epoch,
        is_commit: pending.is_commit,
        coordinator_epoch: partition.epoch().0,
    };
    let mut unmarked = pending.partitions.clone();
    // An older client's next transaction may end exactly like this one. After the coordinator has been
    // loaded again, only the scope tells the two apart.
    let is_pending = |coordinator: &TransactionCoordinator| {
        !scope.cancellation().is_cancelled() && coordinator.are_markers_pending(&pending)
    };
    loop {
        hold.wait_until_released().await;
        // The response also means that the decision is committed.
        let check = partition.request(&pending.transactional_id, Access::Any, |coordinator, _| {
            (is_pending(coordinator), hold.is_held())
        });
        match check.await {
            Ok((false, _)) => return,
            Ok((true, true)) => continue,
            Ok((true, false)) => {
                writer.send_to_leaders(marker, pending.bumps_epoch, &mut unmarked).await;
                // Once the transaction is complete, its producer can begin another. A restore must not
                // apply this transaction's markers to that one.
                let complete = |coordinator: &mut TransactionCoordinator,
                                context: GroupContext<'_>| {
                    let is_held = hold.is_held();
                    if !is_held && is_pending(coordinator) {
                        coordinator.handle_markers_written(&pending, transaction_context(context));
                    }
                    is_held
                };
                if unmarked.is_empty() {
                    match partition.with("", Access::Any, complete) {
                        Ok((false, _)) => return,
                        Ok((true, _)) => continue,
                        Err(_) => {}
                    }
                }
            }
            Err(_) => {}
        }
        scope.runtime().sleep(MARKER_RETRY_PAUSE).await;
    }
}
