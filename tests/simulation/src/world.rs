//! What the clients, the faults and the checks of one run share.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use crate::cluster::Cluster;
use crate::environment::socket::Machine;
use crate::history::History;
use crate::plan::Plan;

pub(crate) const CLIENT_MACHINES: [Machine; 2] = [Machine(100), Machine(101)];

pub(crate) struct World {
    pub(crate) plan: Plan,
    pub(crate) main: Rc<Cluster>,
    pub(crate) mirror: Option<Rc<Cluster>>,
    pub(crate) history: RefCell<History>,
    pub(crate) phase: Cell<Phase>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Phase {
    /// Faults come and go at random.
    RandomFaults,
    /// The cluster recovers, and may then meet a fault that lasts.
    Recovery,
    /// Clients finish their work and begin no more.
    WindingDown,
}

impl World {
    pub(crate) fn clusters(&self) -> impl Iterator<Item = &Rc<Cluster>> {
        [&self.main].into_iter().chain(&self.mirror)
    }

    pub(crate) fn machines(&self) -> Vec<Machine> {
        self.clusters().flat_map(|cluster| cluster.machines()).chain(CLIENT_MACHINES).collect()
    }
}
