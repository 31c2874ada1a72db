//! The store of the cluster state, with conditional writes.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use millrace_coordinator_core::StoreWrite;
use millrace_metadata::{Change, ClusterState};

use crate::network::Caller;
use crate::plan::label;
use crate::runtime::dice;
use crate::world::World;

const TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(crate) struct Store {
    /// Oldest first. Any of them may come back as a backup.
    states: RefCell<Vec<Arc<ClusterState>>>,
    version: Cell<u64>,
    /// How many faults make writes land and then time out.
    pub(crate) muteness: Cell<u32>,
}

impl Store {
    pub(crate) fn state(&self) -> Arc<ClusterState> {
        self.states.borrow().last().cloned().unwrap_or_default()
    }

    /// To any earlier state, or to none.
    pub(crate) fn roll_back(&self) {
        let mut states = self.states.borrow_mut();
        let kept = if dice::percent(25) { 0 } else { dice::below(states.len().max(1)) };
        states.truncate(kept);
        self.version.set(self.version.get() + 1);
    }
}

/// One coordinator's way to the store.
#[derive(Clone)]
pub(crate) struct StoreLink {
    pub(crate) world: Rc<World>,
    pub(crate) caller: Caller,
    pub(crate) known_version: Rc<Cell<u64>>,
}

impl StoreLink {
    pub(crate) async fn read(&self) -> Option<Arc<ClusterState>> {
        let read = async |store: Rc<Store>| (store.state(), store.version.get());
        let (state, version) = self
            .world
            .network
            .call(self.caller, &self.world.store_port, TIMEOUT, read)
            .await
            .ok()?;
        self.known_version.set(version);
        Some(state)
    }

    /// Whether it is known to have landed.
    pub(crate) async fn write(&self, write: StoreWrite) -> bool {
        let expected = self.known_version.get();
        let write = async move |store: Rc<Store>| {
            if store.version.get() != expected {
                return false;
            }
            store.states.borrow_mut().push(write.state.clone());
            store.version.set(expected + 1);
            tracing::info!(position = ?write.state.position(), "stores");
            for change in write.delta.iter().flat_map(|delta| delta.changes()) {
                if let Change::SetPartition(id, it) = change {
                    let (leader, epoch, committed) =
                        (it.leader.map(|it| it.0), it.leader_epoch.0, it.known_high_watermark.0);
                    let sets = [&it.isr, &it.elr, &it.last_known_elr]
                        .map(|set| Vec::from_iter(set.iter().map(|it| it.0)));
                    tracing::info!(?leader, epoch, committed, ?sets, "  {}", label(*id));
                }
            }
            store.muteness.get() == 0 || dice::percent(40)
        };
        let port = &self.world.store_port;
        let landed = self.world.network.call(self.caller, port, TIMEOUT, write).await == Ok(true);
        if landed {
            self.known_version.set(expected + 1);
        }
        landed
    }
}
