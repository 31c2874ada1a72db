//! The Kafka protocol: connections, and a file for each API or close family.

mod alterations;
mod budget;
mod cluster;
mod codes;
mod configs;
mod connection;
mod delete_records;
mod dispatch;
mod fetch;
mod forward;
mod frames;
mod groups;
mod lookup;
mod metadata;
mod offsets;
mod produce;
mod producer_id;
mod reassignments;
mod refusals;
mod sending;
mod topic_partitions;
mod topics;
mod transactions;

use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::sync::Semaphore;

pub(crate) use producer_id::next_producer_id;
pub(crate) use transactions::enlist::serve_enlist;
pub(crate) use transactions::markers::{deliver_markers, serve_markers};
pub(crate) use transactions::peers::Peers;

use crate::Error;
use crate::node::Node;

/// After a failed accept, which mostly means that no file descriptor is free.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub(crate) async fn accept_clients(
    node: Arc<Node>,
    listener: std::net::TcpListener,
    max_connections: usize,
) {
    let listener = match TcpListener::from_std(listener) {
        Ok(listener) => listener,
        Err(cause) => return node.fail(Error::io("accept clients")(cause)),
    };
    let connections = Arc::new(Semaphore::new(max_connections));
    let budgets = connection::Budgets::new();
    loop {
        let (socket, peer) = match listener.accept().await {
            Ok(accepted) => accepted,
            Err(error) => {
                tracing::warn!(%error, "cannot accept a client");
                tokio::time::sleep(ACCEPT_PAUSE).await;
                continue;
            }
        };
        // Its copy of the state may be stale: the client is better off with another broker.
        if node.member(&node.state()).is_none() {
            continue;
        }
        let Ok(permit) = connections.clone().try_acquire_owned() else {
            tracing::warn!(%peer, "refusing a client: {max_connections} are connected");
            continue;
        };
        let serving = connection::serve(node.clone(), socket, peer, budgets.clone());
        node.spawn(async move { (serving.await, permit).0 });
    }
}

/// A duration that a client stated. A negative one is none at all.
fn millis(count: i32) -> Duration {
    Duration::from_millis(count.max(0) as u64)
}
