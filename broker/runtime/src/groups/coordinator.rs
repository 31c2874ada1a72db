//! Fits the group coordinator's state machine into the coordinator runtime.

use std::fmt::Display;
use std::sync::Arc;

use millrace_groups::{DelayedResponse, Effect, GroupContext, GroupError, GroupLoader};
use millrace_ids::{Moment, Offset};
use millrace_kafka_wire::batch::{Record, TransactionMarker};
use millrace_log::Log;
use millrace_metadata::settings::OFFSETS_TOPIC;
use millrace_runtime::TaskScope;
use tokio::sync::oneshot;

use crate::api_error::ApiError;
use crate::coordinator_runtime::{
    Access, AfterWriteHandler, CoordinatorError, CoordinatorPartition, CoordinatorRuntime,
    CoordinatorStateMachine, CoordinatorWrite,
};
use crate::producer_ids::ProducerIds;

/// Receives a response, and the offset that must be committed before the response is sent.
type Waiter = oneshot::Sender<(DelayedResponse, Offset)>;
/// The state machine for one partition of `__consumer_offsets`.
pub type GroupCoordinator = millrace_groups::GroupCoordinator<Waiter>;
pub type GroupCoordinators = CoordinatorRuntime<GroupCoordinator>;

impl CoordinatorStateMachine for GroupCoordinator {
    const TOPIC: &str = OFFSETS_TOPIC;
    type Loader = GroupLoader;
    type AfterWrite = Vec<(Waiter, DelayedResponse)>;

    fn replay(
        loader: &mut GroupLoader,
        record: &Record<'_>,
        producer_id: Option<i64>,
    ) -> Result<(), impl Display> {
        loader.replay(record.key.unwrap_or_default(), record.value, record.timestamp, producer_id)
    }

    fn replay_marker(loader: &mut GroupLoader, marker: TransactionMarker) {
        loader.replay_marker(marker.producer_id, marker.is_commit);
    }

    fn replay_end(loader: &mut GroupLoader, log: &Log) {
        let is_open = |id| {
            log.producer(id).is_some_and(|producer| producer.transaction_first_offset.is_some())
        };
        loader.abort_unless_open(is_open);
    }

    fn finish_loading(loader: GroupLoader, context: GroupContext<'_>) -> Self {
        loader.finish(context)
    }

    fn size_bytes(&self) -> usize {
        GroupCoordinator::size_bytes(self)
    }

    fn handle_metadata(&mut self, context: GroupContext<'_>) {
        self.handle_cluster_state(context);
    }

    fn next_timer(&self, _: GroupContext<'_>) -> Moment {
        GroupCoordinator::next_timer(self)
    }

    fn handle_timer(&mut self, _: &ProducerIds, context: GroupContext<'_>) {
        GroupCoordinator::handle_timer(self, context);
    }

    fn poll_write(&mut self) -> Option<CoordinatorWrite<Self::AfterWrite>> {
        let Effect { group, producer, records, responses } = self.poll_effect()?;
        Some(CoordinatorWrite { key: group, producer, records, after_write: responses })
    }
}

/// Passes delayed responses, such as those to JoinGroup, to the requests that wait for them.
#[derive(Debug)]
pub(crate) struct GroupResponder;

impl AfterWriteHandler<GroupCoordinator> for GroupResponder {
    fn handle(
        &self,
        responses: Vec<(Waiter, DelayedResponse)>,
        _: &Arc<CoordinatorPartition<GroupCoordinator>>,
        _: &TaskScope,
        end_offset: Offset,
    ) {
        for (waiter, response) in responses {
            // The member may have disconnected.
            _ = waiter.send((response, end_offset));
        }
    }
}

impl GroupCoordinators {
    /// Sends a request to the coordinator of `group`, and waits until what it depends on is committed.
    pub async fn request<T>(
        self: &Arc<Self>,
        group: &str,
        access: Access,
        request: impl FnOnce(&mut GroupCoordinator, GroupContext<'_>) -> Result<T, GroupError>,
    ) -> Result<T, ApiError> {
        Ok(self.for_key(group)?.request(group, access, request).await??)
    }
}

impl CoordinatorPartition<GroupCoordinator> {
    /// This is only for metrics. It waits neither for the coordinator to load, nor for what it sees to be committed.
    pub(crate) fn peek<T>(
        self: &Arc<Self>,
        look: impl FnOnce(&GroupCoordinator) -> T,
    ) -> Option<T> {
        let (seen, _) = self.with("", Access::Any, |coordinator, _| look(coordinator)).ok()?;
        Some(seen)
    }

    /// Sends a request whose response the coordinator may delay, as it does until a rebalance completes.
    pub async fn request_delayed(
        self: &Arc<Self>,
        request: impl FnOnce(&mut GroupCoordinator, Waiter, GroupContext<'_>),
    ) -> Result<DelayedResponse, CoordinatorError> {
        let (waiter, response) = oneshot::channel();
        self.wait_until_loaded().await?;
        self.with("", Access::Any, |coordinator, context| request(coordinator, waiter, context))?;
        let (response, end_offset) =
            response.await.map_err(|_| CoordinatorError::NotCoordinator)?;
        self.wait_for_commit(end_offset).await?;
        Ok(response)
    }
}
