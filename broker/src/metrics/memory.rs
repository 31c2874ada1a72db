//! The budget of each part of the broker's memory, and how much of it is in use.

use std::sync::Arc;

use millrace_broker_runtime::BrokerRuntime;
use millrace_broker_runtime::groups::GroupCoordinators;
use millrace_broker_runtime::memory::{CONNECTION_BYTES, MemoryBudgets};
use millrace_broker_runtime::replica::TailCache;
use millrace_broker_runtime::tier::RemoteReader;
use millrace_broker_runtime::transactions::TransactionCoordinators;
use millrace_ids::BrokerId;
use millrace_log::ProducerStateMemory;
use millrace_metrics::Page;
use millrace_metrics::catalog::broker::{MEMORY_BUDGET, MEMORY_USED};

use crate::memory::MemoryPools;

#[derive(Debug)]
pub(crate) struct MemoryMetrics {
    budgets: MemoryBudgets,
    pools: MemoryPools,
    tail_cache: Arc<TailCache>,
    remote_reader: Arc<RemoteReader>,
    producer_state: ProducerStateMemory,
    groups: Arc<GroupCoordinators>,
    transactions: Arc<TransactionCoordinators>,
}

impl MemoryMetrics {
    pub(crate) fn new(broker: &BrokerRuntime, pools: MemoryPools) -> MemoryMetrics {
        MemoryMetrics {
            budgets: broker.foundation.memory,
            pools,
            tail_cache: broker.foundation.tail_cache.clone(),
            remote_reader: broker.foundation.remote_reader.clone(),
            producer_state: broker.foundation.producer_state.clone(),
            groups: broker.coordinators.groups.clone(),
            transactions: broker.coordinators.transactions.coordinators.clone(),
        }
    }

    /// Replication, compaction and uploads size their buffers by their budgets, and do not count their use.
    pub(super) fn report(&self, broker: BrokerId, connection_count: usize, page: &mut Page) {
        let MemoryMetrics {
            budgets,
            pools,
            tail_cache,
            remote_reader,
            producer_state,
            groups,
            transactions,
        } = self;
        let mut report = |part: &str, budget_bytes: usize, used_bytes: Option<usize>| {
            page.gauge(MEMORY_BUDGET, [&broker, &part], budget_bytes as f64);
            if let Some(used_bytes) = used_bytes {
                page.gauge(MEMORY_USED, [&broker, &part], used_bytes as f64);
            }
        };
        let response_bytes = budgets.response_bytes + budgets.response_overdraft_bytes;
        for (part, budget_bytes, pool) in [
            ("requests", budgets.request_bytes, &pools.requests),
            ("decoded_requests", budgets.decoded_request_bytes, &pools.decoded_requests),
            ("responses", response_bytes, &pools.responses),
            ("fetch_sessions", budgets.fetch_session_bytes, &pools.fetch_sessions),
            ("decompression", budgets.decompression_bytes, &pools.decompression),
        ] {
            report(part, budget_bytes, Some(pool.held_bytes()));
        }
        report("connections", budgets.connection_bytes, Some(connection_count * CONNECTION_BYTES));
        report("replication", budgets.replication_bytes, None);
        report("tail_cache", budgets.tail_cache_bytes, Some(tail_cache.held_bytes()));
        report("compaction", budgets.compaction_bytes, None);
        report("producer_state", budgets.producer_state_bytes, Some(producer_state.used_bytes()));
        report("group_state", budgets.group_state_bytes, Some(groups.state_bytes()));
        let transaction_bytes = transactions.state_bytes();
        report("transaction_state", budgets.transaction_state_bytes, Some(transaction_bytes));
        report("uploads", budgets.upload_bytes, None);
        report("downloads", budgets.download_bytes, Some(remote_reader.used_bytes()));
    }
}
