//! The parts that several of the group APIs' responses have in common.

use std::collections::BTreeMap;

use millrace_broker_runtime::ApiError;
use millrace_broker_runtime::coordinator_runtime::CoordinatorError;
use millrace_groups::{DelayedResponse, GroupError, Partitions};
use millrace_ids::TopicId;
use millrace_metadata::access::ResourceKind;

use crate::auth::Caller;

/// A result for each member or partition of a request, unless the request failed as a whole.
pub(super) type ItemResults = Result<Vec<Result<(), GroupError>>, ApiError>;

/// Returns the error code for the item at `position`.
pub(super) fn item_error_code(results: &ItemResults, position: usize) -> i16 {
    match results.as_ref().map(|items| &items[position]) {
        Ok(Ok(())) => 0,
        Ok(Err(error)) => ApiError::from(error.clone()).code.code(),
        Err(error) => error.code.code(),
    }
}

pub(super) fn authorized_operations(caller: &Caller, group_id: &str, are_requested: bool) -> i32 {
    if are_requested {
        caller.authorized_operations(ResourceKind::Group, group_id)
    } else {
        i32::MIN
    }
}

pub(super) fn indexes_by_topic(partitions: &Partitions) -> BTreeMap<TopicId, Vec<i32>> {
    let mut topics = BTreeMap::<_, Vec<_>>::new();
    for partition in partitions {
        topics.entry(partition.topic).or_default().push(partition.index);
    }
    topics
}

/// Waits for a delayed response, but only while the client is connected. A member that disconnects stays in
/// its group, because it may return on another connection.
pub(super) async fn wait_while_connected(
    response: impl Future<Output = Result<DelayedResponse, CoordinatorError>>,
    disconnected: impl Future<Output = ()>,
) -> Result<DelayedResponse, CoordinatorError> {
    tokio::select! {
        biased;
        response = response => response,
        () = disconnected => Err(CoordinatorError::NotCoordinator),
    }
}
