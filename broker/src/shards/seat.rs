//! One shard in a running broker, for one leader epoch: its lock, its timer and its writes.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use millrace_groups::{CoordinatorRecord, GroupContext};
use millrace_ids::{LeaderEpoch, Moment, Offset};
use millrace_kafka_wire::batch::{BatchBuilder, CheckedBatch};
use millrace_metadata::settings::{ClusterSettings, GroupSettings};
use millrace_metadata::{ClusterState, ClusterTime, MetadataPosition};
use millrace_replica::{Acks, Produce};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout, timeout_at};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::budget::Charge;
use super::load::{LoadError, load};
use super::{Machine, Unserved, Write};
use crate::hosted::Hosted;
use crate::node::Node;

/// Kafka's `offsets.commit.timeout.ms`. A request also waits this long for its shard to load.
const PATIENCE: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_millis(250);
/// Compaction may yet remove a record that cannot be read, so loading is tried again now and then.
const UNREADABLE_PAUSE: Duration = Duration::from_secs(60);
/// Well within what a replication stream carries.
const MAX_BATCH_BYTES: usize = 128 << 20;

#[derive(Debug)]
pub(crate) struct Seat<M> {
    pub(crate) hosted: Arc<Hosted>,
    pub(super) epoch: LeaderEpoch,
    loaded: Mutex<Option<Loaded<M>>>,
    status: watch::Sender<Status>,
    /// The timer is due sooner, or the shard must be loaded again.
    changed: Notify,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Status {
    Loading,
    Unreadable,
    /// The shard is loaded, or another broker has taken it over.
    Done,
}

#[derive(Debug)]
struct Loaded<M> {
    shard: M,
    charge: Charge,
    /// Ends with this load: the next may differ, and takes up what is unfinished by itself.
    tenure: DropGuard,
    settings: (MetadataPosition, GroupSettings),
    /// Where the log ended when it was loaded.
    end: Offset,
    /// Where each key's last write ends, while it may be uncommitted. Apart, so that a partition
    /// with too few replicas in sync goes on serving those that need no write.
    written: HashMap<String, Offset>,
    timer: Moment,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Any,
    /// Refused at once if it could not be committed, rather than left to hold up its group.
    Write,
}

impl<M: Machine> Seat<M> {
    pub(super) fn new(hosted: Arc<Hosted>, epoch: LeaderEpoch) -> Arc<Self> {
        let (loaded, changed) = Default::default();
        Arc::new(Seat {
            hosted,
            epoch,
            loaded,
            status: watch::Sender::new(Status::Loading),
            changed,
        })
    }

    /// Returns what `ask` does, once all that it may rest on is committed.
    pub(crate) async fn ask<T>(
        self: &Arc<Self>,
        node: &Arc<Node>,
        key: &str,
        access: Access,
        ask: impl FnOnce(&mut M, GroupContext<'_>) -> T,
    ) -> Result<T, Unserved> {
        self.await_load(node).await?;
        let (outcome, end) = self.with(node, key, access, ask)?;
        self.await_commit(node, end).await.map(|()| outcome)
    }

    pub(super) async fn run(self: &Arc<Self>, node: &Arc<Node>) {
        loop {
            let timer = self.loaded.lock().as_ref().map(|loaded| loaded.timer);
            let has_worked = match timer {
                None => self.load(node).await,
                Some(at) if at > node.clock.now() => {
                    _ = timeout_at(node.clock.instant(at), self.changed.notified()).await;
                    true
                }
                Some(_) => self
                    .with(node, "", Access::Any, |it, around| it.handle_timer(node, around))
                    .is_ok(),
            };
            if !has_worked {
                sleep(RETRY_PAUSE).await;
            }
        }
    }

    /// Those who wait are sent elsewhere.
    pub(super) fn vacate(&self) {
        *self.loaded.lock() = None;
        self.status.send_replace(Status::Done);
    }

    pub(super) fn is_unreadable(&self) -> bool {
        *self.status.borrow() == Status::Unreadable
    }

    /// Returns whether the shard was loaded.
    async fn load(&self, node: &Arc<Node>) -> bool {
        let (loader, end) = match load::<M>(node, &self.hosted, self.epoch).await {
            Ok(loaded) => loaded,
            Err(LoadError::Unavailable) => return false,
            Err(LoadError::Unreadable { offset, cause }) => {
                tracing::error!(
                    topic = M::TOPIC,
                    partition = self.hosted.id().index,
                    %offset,
                    "refusing to load a partition, because {cause}: run the release that wrote it"
                );
                self.status.send_replace(Status::Unreadable);
                sleep(UNREADABLE_PAUSE).await;
                return false;
            }
        };
        let state = node.state();
        let settings = ClusterSettings::resolve(state.spec()).groups;
        let usage = M::usage(&node.shards).clone();
        let mut charge = Charge::new(usage, M::TOPIC, M::limit_bytes(&node.memory));
        let around = surroundings(node, &state, &settings, &charge);
        let (shard, timer) = (M::finish(loader, around), around.now);
        charge.set(shard.size_bytes());
        let (settings, written) = ((state.position(), settings), HashMap::new());
        let mut loaded = self.loaded.lock();
        *loaded = Some(Loaded {
            shard,
            charge,
            tenure: CancellationToken::new().drop_guard(),
            settings,
            end,
            written,
            timer,
        });
        self.status.send_replace(Status::Done);
        true
    }

    pub(super) async fn await_load(&self, node: &Arc<Node>) -> Result<(), Unserved> {
        let mut status = self.status.subscribe();
        if timeout(PATIENCE, status.wait_for(|it| *it != Status::Loading)).await.is_ok() {
            return if self.is_unreadable() { Err(Unserved::Unreadable) } else { Ok(()) };
        }
        // A leader that is cut off never finishes, and must not keep its members from the next.
        let leads = self.hosted.with(node, |replica| replica.serving(Some(self.epoch)).is_ok());
        Err(if leads { Unserved::Loading } else { Unserved::Elsewhere })
    }

    /// The only way to the shard. Also returns the offset that an answer about `key` must wait for.
    pub(super) fn with<T>(
        self: &Arc<Self>,
        node: &Arc<Node>,
        key: &str,
        access: Access,
        ask: impl FnOnce(&mut M, GroupContext<'_>) -> T,
    ) -> Result<(T, Offset), Unserved> {
        let mut slot = self.loaded.lock();
        let loaded = slot.as_mut().ok_or(Unserved::Elsewhere)?;
        let (committed, has_replicas) = self.hosted.with(node, |replica| {
            let serving = replica.serving(Some(self.epoch)).map_err(|_| Unserved::Elsewhere)?;
            Ok((serving.high_watermark, replica.check_min_isr().is_ok()))
        })?;
        if access == Access::Write && !(has_replicas && node.room.left_bytes() > 0) {
            return Err(Unserved::Uncommitted);
        }
        loaded.written.retain(|_, end| *end > committed);
        let state = node.state();
        if loaded.settings.0 != state.position() {
            loaded.settings = (state.position(), ClusterSettings::resolve(state.spec()).groups);
        }
        let around = surroundings(node, &state, &loaded.settings.1, &loaded.charge);
        loaded.shard.handle_state(around);
        let outcome = ask(&mut loaded.shard, around);
        loaded.charge.set(loaded.shard.size_bytes());

        while let Some(Write { key, producer, entries, sequel }) = loaded.shard.poll_write() {
            if !entries.is_empty() {
                let Some(end) = self.append(node, producer, &entries) else {
                    // The shard is ahead of its log.
                    *slot = None;
                    self.status.send_replace(Status::Loading);
                    self.changed.notify_one();
                    return Err(Unserved::Uncommitted);
                };
                loaded.written.insert(key.clone(), end);
            }
            M::carry_out(sequel, self, node, loaded.tenure.token(), loaded.end_for(&key));
        }
        let timer = loaded.shard.next_timer(around);
        if timer < std::mem::replace(&mut loaded.timer, timer) {
            self.changed.notify_one();
        }
        Ok((outcome, loaded.end_for(key)))
    }

    /// As one batch, so that they are stored all or none.
    fn append(
        &self,
        node: &Arc<Node>,
        producer: Option<(i64, i16)>,
        entries: &[CoordinatorRecord],
    ) -> Option<Offset> {
        let (now, wall) = (node.clock.now(), node.clock.wall());
        let size_bytes: usize =
            entries.iter().map(|it| it.key.len() + it.value.as_ref().map_or(0, Vec::len)).sum();
        if size_bytes > MAX_BATCH_BYTES {
            // Only the expiry of very many offsets is this large, and it can be done in parts.
            if entries.iter().all(|entry| entry.value.is_none()) {
                let (first, second) = entries.split_at(entries.len() / 2);
                return self
                    .append(node, producer, first)
                    .and_then(|_| self.append(node, producer, second));
            }
            tracing::warn!(size_bytes, "a change is too large to store");
            return None;
        }
        let mut builder = BatchBuilder::new();
        for CoordinatorRecord { key, value } in entries {
            builder.record(wall, Some(key), value.as_deref());
        }
        if let Some((id, epoch)) = producer {
            builder.producer(id, epoch, -1).transactional();
        }
        let batch = CheckedBatch::from_builder(&builder);
        // Counted, but not refused: the reserve is there for such writes.
        node.room.take(size_bytes);
        let appended = self.hosted.with(node, |replica| {
            replica.serving(Some(self.epoch))?;
            let produce = Produce { batch, acks: Acks::None, deadline: now + PATIENCE };
            node.disk.append(size_bytes, || replica.handle_produce(produce, now, wall))
        });
        appended.ok().map(|appended| appended.end_offset)
    }

    pub(super) async fn await_commit(&self, node: &Arc<Node>, end: Offset) -> Result<(), Unserved> {
        let committed = timeout(PATIENCE, self.hosted.await_commit(node, self.epoch, end)).await;
        committed.map_err(|_| Unserved::Uncommitted)?.map_err(|_| Unserved::Elsewhere)
    }
}

fn surroundings<'a>(
    node: &Node,
    state: &'a ClusterState,
    settings: &'a GroupSettings,
    charge: &Charge,
) -> GroupContext<'a> {
    let ClusterTime { earliest, latest } = node.clock.cluster_time();
    let (now, headroom) = (node.clock.now(), charge.headroom());
    GroupContext { now, latest, earliest, headroom, state, settings }
}

impl<M> Loaded<M> {
    fn end_for(&self, key: &str) -> Offset {
        self.written.get(key).copied().unwrap_or(self.end)
    }
}
