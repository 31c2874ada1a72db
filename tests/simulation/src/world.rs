//! What the clients, the faults and the checks of one run share.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use crate::checks::check_store_writes;
use crate::cluster::{Cluster, Role};
use crate::environment::bucket::{BUCKET_MACHINE, BucketServer};
use crate::environment::executor::Thread;
use crate::environment::socket::Machine;
use crate::faults::Fault;
use crate::history::History;
use crate::plan::Plan;

pub(crate) const CLIENT_MACHINES: [Machine; 2] = [Machine(100), Machine(101)];

/// A disaster ends a world, and the restore starts another with the same bucket.
pub(crate) struct World {
    pub(crate) plan: Plan,
    pub(crate) main: Rc<Cluster>,
    pub(crate) mirror: Option<Rc<Cluster>>,
    pub(crate) history: RefCell<History>,
    pub(crate) phase: Cell<Phase>,
    pub(crate) bucket: Arc<BucketServer>,
    /// The faults that have happened.
    pub(crate) faults: RefCell<Vec<Fault>>,
    /// This thread runs the clusters, the faults and most clients.
    pub(crate) thread: Thread,
    /// This thread runs the transactional producers, which can outlive a disaster.
    pub(crate) transactional_thread: Thread,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Phase {
    /// Faults come and go at random.
    RandomFaults,
    /// The cluster recovers, and may then meet a fault that lasts.
    Recovery,
    /// Clients finish their work and begin no more.
    WindingDown,
    /// Every process, every volume and the store are gone.
    Destroyed,
}

impl World {
    /// Starts the clusters of `plan` on empty volumes.
    pub(crate) fn start(plan: Plan, bucket: Arc<BucketServer>) -> Rc<World> {
        let thread = Thread::ROOT.child();
        let cluster = |role, plan| Cluster::new(role, plan, bucket.clone(), thread);
        let (main, main_writes) = cluster(Role::Main, plan.main.clone());
        let (mirror, mirror_writes) =
            plan.mirror.clone().map(|mirror| cluster(Role::Mirror, mirror)).unzip();
        let world = Rc::new(World {
            plan,
            main,
            mirror,
            history: RefCell::default(),
            phase: Cell::new(Phase::RandomFaults),
            bucket,
            faults: RefCell::default(),
            thread,
            transactional_thread: Thread::ROOT.named_child("client"),
        });
        for (cluster, writes) in
            world.clusters().zip([main_writes].into_iter().chain(mirror_writes))
        {
            thread.spawn(check_store_writes(world.clone(), cluster.clone(), writes));
            cluster.start();
        }
        world
    }

    pub(crate) fn clusters(&self) -> impl Iterator<Item = &Rc<Cluster>> {
        [&self.main].into_iter().chain(&self.mirror)
    }

    pub(crate) fn machines(&self) -> Vec<Machine> {
        let bucket = self.plan.bucket.map(|_| BUCKET_MACHINE);
        let members = self.clusters().flat_map(|cluster| cluster.machines());
        members.chain(CLIENT_MACHINES).chain(bucket).collect()
    }
}
