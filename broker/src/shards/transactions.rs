//! A shard of transactional ids, and the ending of their transactions.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use millrace_groups::{CoordinatorRecord, GroupContext, MemoryHeadroom};
use millrace_ids::{Moment, Offset};
use millrace_kafka_wire::batch::{Record, TransactionMarker};
use millrace_metadata::ClusterTime;
use millrace_metadata::settings::{ClusterSettings, TRANSACTIONS_TOPIC};
use millrace_transactions::{Effect, PendingMarkers, TransactionContext};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::{Access, Machine, Seat, Seats, Shards, Transactions, Unserved, Usage, Write};
use crate::api::{deliver_markers, next_producer_id};
use crate::memory::MemoryBudgets;
use crate::node::Node;

const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// A timer that could not do its work is due again at once, and must not spin.
const MIN_SLEEP: Duration = Duration::from_millis(1);

pub(crate) fn context_of(around: GroupContext<'_>) -> TransactionContext {
    let MemoryHeadroom { admits_new, free_bytes } = around.headroom;
    let time = ClusterTime { earliest: around.earliest, latest: around.latest };
    TransactionContext { now: around.now, time, admits_new, free_bytes }
}

impl Machine for Transactions {
    const TOPIC: &str = TRANSACTIONS_TOPIC;
    type Loader = Transactions;
    type Sequel = Option<PendingMarkers>;

    fn seats(shards: &Shards) -> &Mutex<Seats<Self>> {
        &shards.transactions
    }

    fn usage(shards: &Shards) -> &Arc<Usage> {
        &shards.transaction_usage
    }

    fn limit_bytes(budgets: &MemoryBudgets) -> usize {
        budgets.transaction_state_bytes
    }

    fn size_bytes(&self) -> usize {
        Transactions::size_bytes(self)
    }

    fn replay(shard: &mut Self, record: &Record<'_>, _: Option<i64>) -> Result<(), impl Display> {
        shard.replay(record.key.unwrap_or_default(), record.value)
    }

    fn replay_truncation(shard: &mut Self) {
        shard.replay_truncation();
    }

    fn finish(mut shard: Self, around: GroupContext<'_>) -> Self {
        shard.handle_loaded(context_of(around));
        shard
    }

    fn next_timer(&self, around: GroupContext<'_>) -> Moment {
        Transactions::next_timer(self).max(around.now + MIN_SLEEP)
    }

    fn handle_timer(&mut self, node: &Node, around: GroupContext<'_>) {
        let id_life = ClusterSettings::resolve(around.state.spec()).transactional_id_expiration;
        Transactions::handle_timer(self, context_of(around), id_life, || next_producer_id(node));
    }

    fn poll_write(&mut self) -> Option<Write<Option<PendingMarkers>>> {
        let (key, entries, sequel) = match self.poll_effect()? {
            Effect::Store(id, value) => {
                (id.clone(), vec![CoordinatorRecord { key: id.into_bytes(), value }], None)
            }
            Effect::WriteMarkers(ending) => {
                (ending.transactional_id.clone(), Vec::new(), Some(ending))
            }
        };
        Some(Write { key, producer: None, entries, sequel })
    }

    fn carry_out(
        ending: Option<PendingMarkers>,
        seat: &Arc<Seat<Self>>,
        node: &Arc<Node>,
        tenure: &CancellationToken,
        _: Offset,
    ) {
        if let Some(ending) = ending {
            node.spawn_until(tenure, end(seat.clone(), node.clone(), tenure.clone(), ending));
        }
    }
}

/// Goes on until every marker is committed.
async fn end(
    seat: Arc<Seat<Transactions>>,
    node: Arc<Node>,
    tenure: CancellationToken,
    ending: PendingMarkers,
) {
    let marker = TransactionMarker {
        producer_id: ending.producer.id,
        producer_epoch: ending.producer.epoch,
        is_commit: ending.is_commit,
        coordinator_epoch: seat.epoch.0,
    };
    let mut unmarked = ending.partitions.clone();
    // An older client's next transaction may end just as this one, so only the tenure tells them apart.
    let is_wanted =
        |shard: &Transactions| !tenure.is_cancelled() && shard.are_markers_pending(&ending);
    loop {
        // The answer also means that the decision is committed.
        let step = async {
            if seat.ask(&node, &ending.transactional_id, Access::Any, |it, _| is_wanted(it)).await?
            {
                deliver_markers(&node, marker, ending.bumps_epoch, &mut unmarked).await;
                if !unmarked.is_empty() {
                    return Err(Unserved::Uncommitted);
                }
                seat.with(&node, "", Access::Any, |it, around| {
                    if is_wanted(it) {
                        it.handle_markers_written(&ending, context_of(around));
                    }
                })?;
            }
            Ok(())
        };
        match step.await {
            Ok(()) => return,
            Err(_) => tokio::time::sleep(RETRY_PAUSE).await,
        }
    }
}
