//! A broker process: the production replicas and shards, and the carrying out of their effects.

mod api;
mod control;
mod hosted;
mod replication;
mod shards;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use millrace_coordinator_core::BrokerIdentity;
use millrace_disk::{Disk, MemoryDisk};
use millrace_ids::{
    BrokerEpoch, BrokerId, Incarnation, Moment, Offset, PartitionId, Timestamp, VolumeId,
};
use millrace_metadata::{ClusterState, ReplicaAssignment};
use millrace_replica::StreamKind;

pub(crate) use api::{Failure, Fetched};
pub(crate) use control::{Envelope, Push};
use hosted::Hosted;
pub(crate) use shards::context_of;

use crate::network::Caller;
use crate::runtime::{Process, Queue, Signal, dice, now, sleep};
use crate::world::World;

/// What outlives a process. Only the logs are files; the rest is written whole, and synced.
pub(crate) struct Volume {
    pub(crate) id: VolumeId,
    pub(crate) disk: Arc<MemoryDisk>,
    pub(crate) copy: RefCell<Arc<ClusterState>>,
    clean_shutdown: RefCell<Option<(BrokerEpoch, Ends)>>,
}

/// Where each log ended, by its folder.
type Ends = BTreeMap<PathBuf, Offset>;

pub(crate) struct Node {
    world: Rc<World>,
    id: BrokerId,
    pub(crate) incarnation: Incarnation,
    process: Process,
    caller: Caller,
    volume: Rc<Volume>,
    /// The volume's copy, once the replicas have taken it in.
    state: RefCell<Arc<ClusterState>>,
    changed: Signal,
    is_storing: Cell<bool>,
    is_closing: Cell<bool>,
    replicas: RefCell<BTreeMap<PartitionId, Rc<Hosted>>>,
    links: RefCell<BTreeMap<(BrokerId, StreamKind), Rc<replication::Link>>>,
    seats: RefCell<BTreeMap<PartitionId, Rc<shards::Seat>>>,
    proposals: Queue<PartitionId>,
    failures: Queue<PartitionId>,
    started: Moment,
    last_check: Cell<Option<Moment>>,
    producer_ids: Cell<i64>,
}

impl Volume {
    pub(crate) fn empty() -> Rc<Volume> {
        let disk = Arc::new(MemoryDisk::new());
        disk.create_dir("/logs".as_ref())
            .and_then(|()| disk.fsync_dir("/".as_ref()))
            .expect("it is sound");
        let (copy, clean_shutdown) = Default::default();
        Rc::new(Volume { id: VolumeId(dice::any().into()), disk, copy, clean_shutdown })
    }

    pub(crate) fn path_of(id: PartitionId, assignment: ReplicaAssignment) -> PathBuf {
        format!("/logs/{}/{}.{}", id.topic.0, id.index, assignment.assigned_at).into()
    }
}

impl Node {
    pub(crate) fn start(world: &Rc<World>, id: BrokerId, process: &Process) -> Rc<Node> {
        let volume = world.volumes[id.0 as usize].borrow().clone();
        let (changed, is_storing, is_closing, replicas, links, seats) = Default::default();
        let (proposals, failures, last_check, producer_ids) = Default::default();
        let node = Rc::new(Node {
            world: world.clone(),
            id,
            incarnation: Incarnation(dice::any()),
            process: process.clone(),
            caller: Caller { machine: world.broker(id).port.machine, may_echo: true },
            state: volume.copy.clone(),
            volume,
            changed,
            is_storing,
            is_closing,
            replicas,
            links,
            seats,
            proposals,
            failures,
            started: now(),
            last_check,
            producer_ids,
        });
        process.spawn(node.clone().keep_registered());
        process.spawn(node.clone().send_proposals());
        process.spawn(node.clone().send_failures());
        process.spawn(node.clone().keep_house());
        process.spawn(node.clone().keep_compacting());
        node
    }

    pub(crate) fn state(&self) -> Arc<ClusterState> {
        self.state.borrow().clone()
    }

    pub(crate) fn member(&self) -> Option<BrokerIdentity> {
        self.member_in(&self.state.borrow())
    }

    pub(crate) fn wall(&self) -> Timestamp {
        self.world.broker(self.id).wall()
    }

    pub(crate) fn next_producer_id(&self) -> Option<i64> {
        Some(self.member()?.epoch.0 << 32 | self.producer_ids.replace(self.producer_ids.get() + 1))
    }

    fn member_in(&self, state: &ClusterState) -> Option<BrokerIdentity> {
        let me = state.broker(self.id).filter(|me| me.incarnation == self.incarnation)?;
        Some(BrokerIdentity { cluster: state.id()?, broker: self.id, epoch: me.epoch })
    }

    fn replica(&self, id: PartitionId) -> Option<Rc<Hosted>> {
        self.replicas.borrow().get(&id).cloned()
    }

    fn all_replicas(&self) -> Vec<Rc<Hosted>> {
        self.replicas.borrow().values().cloned().collect()
    }

    /// Blocking work, with time for other things to happen before it and after.
    async fn on_disk<T>(&self, work: impl FnOnce() -> T) -> T {
        sleep(dice::millis(0..self.world.plan.sync_ms)).await;
        let outcome = work();
        self.die_with_disk();
        sleep(dice::millis(0..1)).await;
        outcome
    }

    /// This is how a process is killed between two calls to its disk.
    fn die_with_disk(&self) {
        if self.volume.disk.has_halted() {
            self.process.kill();
        }
    }
}
