//! Ending the transactions that a promoted partition's source left open.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use millrace_replica::ReplicaError;

use crate::node::Node;

const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// Looks at each such partition once in each leadership.
pub(super) async fn abort_what_was_left_open(node: Arc<Node>) {
    let (mut states, mut sealed) = (node.state.subscribe(), HashSet::new());
    loop {
        let (state, before) = (states.borrow_and_update().clone(), std::mem::take(&mut sealed));
        let promoted =
            state.topics().filter(|it| it.mirror_origin.is_some() && it.active_mirror().is_none());
        let led = promoted
            .flat_map(|it| it.partitions_by_id())
            .filter(|(_, it)| it.leader == Some(node.id));
        let mut has_failed = false;
        for leadership @ (id, _) in Vec::from_iter(led.map(|(id, it)| (id, it.leader_epoch))) {
            let abort = || {
                let hosted = node.replica(id).ok_or(ReplicaError::NotLeader)?;
                hosted.with(&node, |it| it.handle_promoted(node.clock.now(), node.clock.wall()))
            };
            match if before.contains(&leadership) { Ok(0) } else { abort() } {
                Ok(0) => _ = sealed.insert(leadership),
                Ok(count) => {
                    tracing::info!(partition = %id, count, "aborted the source's open transactions");
                    sealed.insert(leadership);
                }
                Err(_) => has_failed = true,
            }
            tokio::task::consume_budget().await;
        }
        tokio::select! {
            _ = states.changed() => {}
            () = tokio::time::sleep(RETRY_PAUSE), if has_failed => {}
        }
    }
}
