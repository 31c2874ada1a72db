//! Appending a transaction's marker to a partition that this broker leads.

use std::sync::Arc;
use std::time::Duration;

use millrace_kafka_wire::batch::TransactionMarker;
use millrace_metadata::settings::OFFSETS_TOPIC;
use millrace_replica::{Acks, Produce, ReplicaError, ServingReplica};
use tokio::sync::oneshot;

use super::{Access, Groups, Unserved, seat_at};
use crate::hosted::Hosted;
use crate::node::Node;

const COMMIT_TIMEOUT: Duration = Duration::from_secs(5);

/// Appends the marker if `check` allows it under the replica's lock, and waits until it is committed.
///
/// The outer error is that of the group coordinator, for a partition of `__consumer_offsets`.
pub(crate) async fn write_marker(
    node: &Arc<Node>,
    hosted: &Arc<Hosted>,
    marker: TransactionMarker,
    check: impl FnOnce(ServingReplica<'_>) -> Result<(), ReplicaError>,
) -> Result<Result<(), ReplicaError>, Unserved> {
    let (state, id) = (node.state(), hosted.id());
    let appended = if state.topic(id.topic).is_some_and(|topic| &*topic.name == OFFSETS_TOPIC) {
        // The groups must hear of it in its place among their own writes.
        let Some(seat) = seat_at::<Groups>(node, &state, id) else {
            return Ok(Err(ReplicaError::NotLeader));
        };
        let asking = seat.ask(node, "", Access::Any, |groups, _| {
            append(node, hosted, marker, check)
                .inspect(|_| groups.handle_marker(marker.producer_id, marker.is_commit))
        });
        asking.await?
    } else {
        append(node, hosted, marker, check)
    };
    Ok(match appended {
        Ok(committed) => committed.await.unwrap_or(Err(ReplicaError::NotLeader)),
        Err(error) => Err(error),
    })
}

fn append(
    node: &Arc<Node>,
    hosted: &Arc<Hosted>,
    marker: TransactionMarker,
    check: impl FnOnce(ServingReplica<'_>) -> Result<(), ReplicaError>,
) -> Result<oneshot::Receiver<Result<(), ReplicaError>>, ReplicaError> {
    let (now, wall, (waiter, committed)) =
        (node.clock.now(), node.clock.wall(), oneshot::channel());
    hosted.with(node, |replica| {
        check(replica.serving(None)?)?;
        let batch = marker.to_batch(wall);
        let size_bytes = batch.header().size_bytes;
        let produce = Produce { batch, acks: Acks::All(waiter), deadline: now + COMMIT_TIMEOUT };
        node.disk.append(size_bytes, || replica.handle_produce(produce, now, wall))?;
        Ok(committed)
    })
}
