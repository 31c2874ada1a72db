//! The machines of one run, and what keeps their processes running.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use millrace_ids::{BrokerId, Timestamp};

use crate::broker::{Node, Volume};
use crate::coordinator::Coordinator;
use crate::history::History;
use crate::network::{Machine, Network, Port};
use crate::plan::Plan;
use crate::runtime::{Process, Signal, dice, now, sleep};
use crate::store::Store;

const FIRST_WALL_MS: i64 = 1_800_000_000_000;
const CLIENT_MACHINES: usize = 2;

pub(crate) struct World {
    pub(crate) plan: Plan,
    pub(crate) network: Rc<Network>,
    /// By broker id, which is also the number of the machine.
    pub(crate) brokers: Vec<Host<Node>>,
    pub(crate) volumes: Vec<RefCell<Rc<Volume>>>,
    pub(crate) coordinators: Vec<Host<Coordinator>>,
    pub(crate) store: Rc<Store>,
    pub(crate) store_port: Rc<Port<Store>>,
    pub(crate) client_machines: Vec<Machine>,
    pub(crate) history: RefCell<History>,
    /// Clients begin nothing new.
    pub(crate) is_winding_down: Cell<bool>,
}

/// A machine whose process is restarted whenever it ends.
pub(crate) struct Host<S> {
    pub(crate) port: Rc<Port<S>>,
    /// How many faults keep it from that.
    holds: Cell<u32>,
    released: Signal,
    clock_skew_ms: i64,
}

impl World {
    pub(crate) fn new(plan: Plan) -> Rc<World> {
        let mut machines = (0..).map(Machine);
        let brokers = machines.by_ref().take(plan.brokers).map(Host::new).collect();
        let coordinators = machines.by_ref().take(plan.coordinators).map(Host::new).collect();
        let client_machines = machines.by_ref().take(CLIENT_MACHINES).collect();
        let (store, store_port) =
            (Rc::<Store>::default(), Port::new(machines.next().expect("there is no last")));
        store_port.bind(Some((Process::new("store".into()), store.clone())));
        Rc::new(World {
            network: Network::new(),
            brokers,
            volumes: (0..plan.brokers).map(|_| RefCell::new(Volume::empty())).collect(),
            coordinators,
            store,
            store_port,
            client_machines,
            history: RefCell::default(),
            is_winding_down: Cell::new(false),
            plan,
        })
    }

    pub(crate) fn machines(&self) -> Vec<Machine> {
        (0..=self.store_port.machine.0).map(Machine).collect()
    }

    pub(crate) fn broker(&self, id: BrokerId) -> &Host<Node> {
        &self.brokers[id.0 as usize]
    }

    /// The servers hold the world, and it them.
    pub(crate) fn dismantle(&self) {
        self.brokers.iter().for_each(|host| host.port.bind(None));
        self.coordinators.iter().for_each(|host| host.port.bind(None));
    }
}

impl<S> Host<S> {
    fn new(machine: Machine) -> Host<S> {
        let (holds, released) = Default::default();
        Host { port: Port::new(machine), holds, released, clock_skew_ms: dice::below(400) as i64 }
    }

    pub(crate) fn wall(&self) -> Timestamp {
        Timestamp(FIRST_WALL_MS + self.clock_skew_ms + now().0.as_millis() as i64)
    }

    pub(crate) async fn supervise(&self, name: String, start: impl Fn(&Process) -> Rc<S>) {
        loop {
            self.released.until(|| self.holds.get() == 0).await;
            let process = Process::new(name.as_str().into());
            self.port.bind(Some((process.clone(), start(&process))));
            process.ended().await;
            self.port.bind(None);
            sleep(dice::millis(5..300)).await;
        }
    }

    pub(crate) fn kill(&self) {
        if let Some((process, _)) = self.port.server() {
            process.kill();
        }
    }

    /// No new process starts until `fault` is over.
    pub(crate) async fn held(&self, fault: impl Future<Output = ()>) {
        self.holds.set(self.holds.get() + 1);
        fault.await;
        self.holds.set(self.holds.get() - 1);
        self.released.notify();
    }
}
