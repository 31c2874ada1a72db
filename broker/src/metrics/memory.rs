//! The budget of each part of the broker's memory, and how much of it is in use.

use std::sync::atomic::Ordering::Relaxed;

use millrace_metrics::Page;
use millrace_metrics::catalog::broker::{MEMORY_BUDGET, MEMORY_USED};

use crate::memory::CONNECTION_BYTES;
use crate::node::Node;

/// Replication and compaction size their buffers by their budgets, and do not count their use.
pub(super) fn report(node: &Node, page: &mut Page) {
    let (budgets, pools) = (&node.memory, &node.pools);
    let listeners = node.metrics.listeners.iter();
    let connection_count: u64 = listeners.map(|(_, visits)| visits.open.load(Relaxed)).sum();
    let response_bytes = budgets.response_bytes + budgets.response_overdraft_bytes;
    let parts = [
        ("requests", budgets.request_bytes, Some(pools.requests.held_bytes())),
        (
            "decoded_requests",
            budgets.decoded_request_bytes,
            Some(pools.decoded_requests.held_bytes()),
        ),
        ("responses", response_bytes, Some(pools.responses.held_bytes())),
        ("fetch_sessions", budgets.fetch_session_bytes, Some(pools.fetch_sessions.held_bytes())),
        (
            "connections",
            budgets.connection_bytes,
            Some(connection_count as usize * CONNECTION_BYTES),
        ),
        ("replication", budgets.replication_bytes, None),
        ("tail_cache", budgets.tail_cache_bytes, Some(node.tails.held_bytes())),
        ("decompression", budgets.decompression_bytes, Some(pools.decompression.held_bytes())),
        ("compaction", budgets.compaction_bytes, None),
        ("producer_state", budgets.producer_state_bytes, Some(pools.producer_state.used_bytes())),
        ("group_state", budgets.group_state_bytes, Some(node.shards.group_state_bytes())),
        (
            "transaction_state",
            budgets.transaction_state_bytes,
            Some(node.shards.transaction_state_bytes()),
        ),
    ];
    for (part, budget_bytes, used_bytes) in parts {
        page.gauge(MEMORY_BUDGET, [&node.id, &part], budget_bytes as f64);
        if let Some(used_bytes) = used_bytes {
            page.gauge(MEMORY_USED, [&node.id, &part], used_bytes as f64);
        }
    }
}
