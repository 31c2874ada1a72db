//! The shards of groups and of transactions, each on the log of a partition that this broker leads.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use millrace_groups::{CoordinatorRecord, GroupContext, GroupLoader, MemoryHeadroom};
use millrace_ids::{LeaderEpoch, Offset, PartitionId};
use millrace_kafka_wire::batch::{BatchBuilder, CheckedBatch, Records, TransactionMarker, batches};
use millrace_metadata::settings::{ClusterSettings, GroupSettings};
use millrace_metadata::{ClusterState, ClusterTime};
use millrace_replica::{Acks, Produce, ReplicaError};
use millrace_transactions::{Effect, PendingMarkers, TransactionContext};

use super::hosted::Hosted;
use super::{Failure, Node};
use crate::plan::{OFFSETS, TRANSACTIONS};
use crate::runtime::{Scope, ms, now, sleep, timeout};

const PATIENCE: Duration = Duration::from_secs(3);

/// Only one of the two machines is in use. Dropping a seat ends its tasks.
pub(super) struct Seat {
    hosted: Rc<Hosted>,
    epoch: LeaderEpoch,
    settings: GroupSettings,
    machines: RefCell<Machines>,
    tasks: Scope,
}

pub(crate) struct Machines {
    pub(crate) groups: millrace_groups::GroupCoordinator<()>,
    pub(crate) transactions: millrace_transactions::TransactionCoordinator,
}

pub(crate) fn context_of(around: GroupContext<'_>) -> TransactionContext {
    TransactionContext::unlimited(around.now, ClusterTime::exactly(around.latest))
}

impl Node {
    /// Returns what `ask` does, once all that it may rest on is committed.
    pub(crate) async fn ask_shard<T>(
        self: &Rc<Self>,
        id: PartitionId,
        ask: impl FnOnce(&mut Machines, GroupContext<'_>) -> T,
    ) -> Result<T, Failure> {
        let (outcome, epoch, end) = self.with_shard(id, ask)?;
        let hosted = self.replica(id).expect("it has a seat");
        let is_committed = hosted.moved.find(|| match hosted.committed.get() {
            Some((led, committed)) if led == epoch => (committed >= end).then_some(true),
            _ => Some(false),
        });
        (timeout(PATIENCE, is_committed).await == Some(true))
            .then_some(outcome)
            .ok_or(Failure::Retry)
    }

    /// Loads the shards that have become ours, and runs their timers.
    pub(super) fn tend_shards(self: &Rc<Self>) {
        _ = self.with_shard(OFFSETS, |it, around| it.groups.handle_timer(around));
        _ = self.with_shard(TRANSACTIONS, |it, around| {
            it.transactions.handle_timer(context_of(around), Duration::from_hours(1), || {
                self.next_producer_id()
            });
        });
    }

    fn with_shard<T>(
        self: &Rc<Self>,
        id: PartitionId,
        ask: impl FnOnce(&mut Machines, GroupContext<'_>) -> T,
    ) -> Result<(T, LeaderEpoch, Offset), Failure> {
        // A seat that fails is ahead of its log, or deposed, and is not put back.
        let seat = self.seats.borrow_mut().remove(&id);
        let seat = seat.or_else(|| self.load(id)).ok_or(Failure::Retry)?;
        seat.hosted.with(self, |replica| replica.serving(Some(seat.epoch)).map(drop))?;
        let (state, mut machines) = (self.state(), seat.machines.borrow_mut());
        let around = self.surroundings(&state, &seat.settings);
        machines.groups.handle_cluster_state(around);
        let outcome = ask(&mut machines, around);
        while let Some(effect) = machines.groups.poll_effect() {
            self.store(&seat, effect.producer, &effect.records)?;
        }
        while let Some(effect) = machines.transactions.poll_effect() {
            match effect {
                Effect::Store(id, value) => {
                    self.store(&seat, None, &[CoordinatorRecord { key: id.into_bytes(), value }])?
                }
                Effect::WriteMarkers(ending) => {
                    seat.tasks.spawn(self.clone().end(seat.epoch, ending))
                }
            }
        }
        let end = seat
            .hosted
            .with(self, |it| it.serving(Some(seat.epoch)).map(|it| it.log.end_offset()))?;
        self.seats.borrow_mut().insert(id, seat.clone());
        Ok((outcome, seat.epoch, end))
    }

    fn load(self: &Rc<Self>, id: PartitionId) -> Option<Rc<Seat>> {
        let (hosted, state) = (self.replica(id)?, self.state());
        let (mut loader, mut transactions) =
            (GroupLoader::default(), millrace_transactions::TransactionCoordinator::default());
        let (epoch, mut next, end) = hosted.with(self, |replica| {
            replica
                .serving(None)
                .ok()
                .map(|it| (it.leader_epoch, it.log.first_stored_offset(), it.log.end_offset()))
        })?;
        while next < end {
            let chunk = hosted.with(self, |replica| {
                let read = replica.log()?.plan_read(next, end, usize::MAX, true).run();
                read.inspect_err(|error| replica.handle_log_error(error)).ok()
            })?;
            next = chunk.end_offset;
            for (header, batch) in batches(&chunk.bytes).map(|it| it.expect("it was verified")) {
                if let Some(marker) = TransactionMarker::read(&header, batch) {
                    loader.replay_marker(marker.producer_id, marker.is_commit);
                    continue;
                }
                let producer = header.is_transactional().then_some(header.producer_id);
                let mut records = Records::stored(batch).expect("it was verified");
                while let Some(it) = records.next_record().expect("it was verified") {
                    let key = it.key.expect("a shard's records have keys");
                    match id {
                        OFFSETS => loader
                            .replay(key, it.value, it.timestamp, producer)
                            .expect("we wrote it"),
                        _ => transactions.replay(key, it.value).expect("we wrote it"),
                    }
                }
            }
        }
        let settings = ClusterSettings::resolve(state.spec()).groups;
        let around = self.surroundings(&state, &settings);
        let groups = loader.finish(around);
        transactions.handle_loaded(context_of(around));
        let machines = RefCell::new(Machines { groups, transactions });
        Some(Rc::new(Seat { hosted, epoch, settings, machines, tasks: self.process.scope() }))
    }

    fn surroundings<'a>(
        &self,
        state: &'a ClusterState,
        settings: &'a GroupSettings,
    ) -> GroupContext<'a> {
        let (wall, headroom) = (self.wall(), MemoryHeadroom::UNLIMITED);
        GroupContext { now: now(), latest: wall, earliest: wall, headroom, state, settings }
    }

    fn store(
        self: &Rc<Self>,
        seat: &Seat,
        producer: Option<(i64, i16)>,
        entries: &[CoordinatorRecord],
    ) -> Result<(), ReplicaError> {
        if entries.is_empty() {
            return Ok(());
        }
        let mut builder = BatchBuilder::new();
        for CoordinatorRecord { key, value } in entries {
            builder.record(self.wall(), Some(key), value.as_deref());
        }
        if let Some((id, epoch)) = producer {
            builder.producer(id, epoch, -1).transactional();
        }
        let produce = Produce {
            batch: CheckedBatch::from_builder(&builder),
            acks: Acks::None,
            deadline: now() + PATIENCE,
        };
        seat.hosted
            .with(self, |replica| replica.handle_produce(produce, now(), self.wall()).map(drop))
    }

    async fn end(self: Rc<Self>, epoch: LeaderEpoch, ending: PendingMarkers) {
        let marker = TransactionMarker {
            producer_id: ending.producer.id,
            producer_epoch: ending.producer.epoch,
            is_commit: ending.is_commit,
            coordinator_epoch: epoch.0,
        };
        while self.ask_shard(TRANSACTIONS, |_, _| ()).await.is_err() {
            sleep(ms(100)).await;
        }
        for &id in &ending.partitions {
            let bumps = ending.bumps_epoch;
            let write = async move |node: Rc<Node>| node.write_marker(id, marker, bumps).await;
            while let Err(Failure::Retry) = self.call_leader(id, write).await {
                sleep(ms(100)).await;
            }
        }
        _ = self.with_shard(TRANSACTIONS, |it, around| {
            it.transactions.handle_markers_written(&ending, context_of(around))
        });
    }
}
