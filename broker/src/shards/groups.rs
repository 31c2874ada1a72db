//! A shard of consumer groups.

use std::fmt::Display;
use std::sync::Arc;

use millrace_groups::{DelayedResponse, Effect, GroupContext, GroupLoader};
use millrace_ids::{Moment, Offset};
use millrace_kafka_wire::batch::{Record, TransactionMarker};
use millrace_log::Log;
use millrace_metadata::settings::OFFSETS_TOPIC;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use super::{Access, Machine, Seat, Seats, Shards, Unserved, Usage, Write};
use crate::memory::MemoryBudgets;
use crate::node::Node;

/// An answer, and the offset that must be committed before it leaves.
type Waiter = oneshot::Sender<(DelayedResponse, Offset)>;
pub(crate) type Groups = millrace_groups::GroupCoordinator<Waiter>;

impl Machine for Groups {
    const TOPIC: &str = OFFSETS_TOPIC;
    type Loader = GroupLoader;
    type Sequel = Vec<(Waiter, DelayedResponse)>;

    fn seats(shards: &Shards) -> &Mutex<Seats<Self>> {
        &shards.groups
    }

    fn usage(shards: &Shards) -> &Arc<Usage> {
        &shards.group_usage
    }

    fn limit_bytes(budgets: &MemoryBudgets) -> usize {
        budgets.group_state_bytes
    }

    fn size_bytes(&self) -> usize {
        Groups::size_bytes(self)
    }

    fn replay(
        loader: &mut GroupLoader,
        record: &Record<'_>,
        producer: Option<i64>,
    ) -> Result<(), impl Display> {
        loader.replay(record.key.unwrap_or_default(), record.value, record.timestamp, producer)
    }

    fn replay_marker(loader: &mut GroupLoader, marker: TransactionMarker) {
        loader.replay_marker(marker.producer_id, marker.is_commit);
    }

    fn replay_end(loader: &mut GroupLoader, log: &Log) {
        loader.abort_unless_open(|id| {
            log.producer(id).is_some_and(|it| it.transaction_first_offset.is_some())
        });
    }

    fn finish(loader: GroupLoader, around: GroupContext<'_>) -> Self {
        loader.finish(around)
    }

    fn handle_state(&mut self, around: GroupContext<'_>) {
        Groups::handle_cluster_state(self, around);
    }

    fn next_timer(&self, _: GroupContext<'_>) -> Moment {
        Groups::next_timer(self)
    }

    fn handle_timer(&mut self, _: &Node, around: GroupContext<'_>) {
        Groups::handle_timer(self, around);
    }

    fn poll_write(&mut self) -> Option<Write<Self::Sequel>> {
        let Effect { group, producer, records: entries, responses: answers } =
            self.poll_effect()?;
        Some(Write { key: group, producer, entries, sequel: answers })
    }

    fn carry_out(
        answers: Self::Sequel,
        _: &Arc<Seat<Self>>,
        _: &Arc<Node>,
        _: &CancellationToken,
        end: Offset,
    ) {
        answers.into_iter().for_each(|(waiter, answer)| _ = waiter.send((answer, end)));
    }
}

impl Seat<Groups> {
    /// For metrics alone: it waits neither for the shard to load nor for what it sees to be committed.
    pub(crate) fn glance<T>(
        self: &Arc<Self>,
        node: &Arc<Node>,
        look: impl FnOnce(&Groups) -> T,
    ) -> Option<T> {
        Some(self.with(node, "", Access::Any, |shard, _| look(shard)).ok()?.0)
    }

    /// For a request that the shard answers when it sees fit.
    pub(crate) async fn ask_and_wait(
        self: &Arc<Self>,
        node: &Arc<Node>,
        ask: impl FnOnce(&mut Groups, Waiter, GroupContext<'_>),
    ) -> Result<DelayedResponse, Unserved> {
        let (waiter, answer) = oneshot::channel();
        self.await_load(node).await?;
        self.with(node, "", Access::Any, |shard, around| ask(shard, waiter, around))?;
        let (answer, end) = answer.await.map_err(|_| Unserved::Elsewhere)?;
        self.await_commit(node, end).await.map(|()| answer)
    }
}
