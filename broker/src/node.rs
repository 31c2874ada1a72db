//! What all of a broker's tasks share.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use millrace_ids::{BrokerId, Incarnation, MetadataSequence, PartitionId};
use millrace_metadata::{ClusterState, proto as state};
use millrace_rpc::{ActiveCoordinatorClient, Security, proto};
use parking_lot::{Mutex, RwLock};
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tonic::Status;

use crate::Error;
use crate::capacity::Room;
use crate::certificate_expiry::CertificateExpiry;
use crate::clock::BrokerClock;
use crate::control::{Contact, Reports};
use crate::disk::DiskPool;
use crate::hang_up::HangUp;
use crate::hosted::Hosted;
use crate::memory::{MemoryBudgets, MemoryPools};
use crate::metrics::Metrics;
use crate::mirror::Mirrors;
use crate::peers::Peers;
use crate::repair::Repairs;
use crate::replication::{Links, Throttles};
use crate::shards::Shards;
use crate::tail::TailCache;
use crate::timers::Timers;
use crate::volume::Volume;

/// Locks nest one way: a shard first, then a replica's, then any other, and nothing under those.
#[derive(Debug)]
pub(crate) struct Node {
    pub(crate) id: BrokerId,
    pub(crate) incarnation: Incarnation,
    pub(crate) clock: BrokerClock,
    pub(crate) certificates: CertificateExpiry,
    pub(crate) memory: MemoryBudgets,
    pub(crate) pools: MemoryPools,
    pub(crate) security: Security,
    pub(crate) coordinators: ActiveCoordinatorClient,
    pub(crate) volume: Volume,
    pub(crate) disk: DiskPool,
    pub(crate) room: Room,
    /// The synced copy. It is published after the replicas have taken it in.
    pub(crate) state: watch::Sender<Arc<ClusterState>>,
    pub(crate) replicas: RwLock<HashMap<PartitionId, Arc<Hosted>>>,
    pub(crate) shards: Shards,
    pub(crate) peers: Peers,
    pub(crate) mirrors: Mirrors,
    pub(crate) links: Links,
    pub(crate) repairs: Repairs,
    pub(crate) throttles: Throttles,
    pub(crate) hang_up: HangUp,
    pub(crate) tails: TailCache,
    pub(crate) timers: Timers,
    pub(crate) contact: Contact,
    pub(crate) reports: Reports,
    pub(crate) producer_ids: AtomicU64,
    pub(crate) metrics: Metrics,
    pub(crate) runtime: Handle,
    /// Ends every task.
    pub(crate) halt: CancellationToken,
    pub(crate) failure: Mutex<Option<Error>>,
}

impl Node {
    pub(crate) fn state(&self) -> Arc<ClusterState> {
        self.state.borrow().clone()
    }

    pub(crate) async fn await_state(&self, accept: impl Fn(&ClusterState) -> bool) {
        // The sender is ours, so the channel cannot close.
        _ = self.state.subscribe().wait_for(|state| accept(state)).await;
    }

    pub(crate) async fn await_sequence(&self, sequence: MetadataSequence) {
        self.await_state(|state| state.position().sequence >= sequence).await;
    }

    /// Who this process is in `state`, if it is registered there.
    pub(crate) fn member(&self, state: &ClusterState) -> Option<proto::BrokerIdentity> {
        let me = state.broker(self.id).filter(|me| me.incarnation == self.incarnation)?;
        let cluster_id = Some(state.id()?.into());
        Some(proto::BrokerIdentity { cluster_id, broker: me.id.0, epoch: me.epoch.0 })
    }

    /// An address may have passed to a broker of another cluster.
    pub(crate) fn admit_peer(&self, cluster: Option<state::Uuid>) -> Result<(), Status> {
        let is_ours = cluster == self.state().id().map(Into::into);
        is_ours.then_some(()).ok_or_else(|| Status::failed_precondition("this is another cluster"))
    }

    pub(crate) fn replica(&self, id: PartitionId) -> Option<Arc<Hosted>> {
        self.replicas.read().get(&id).cloned()
    }

    pub(crate) fn all_replicas(&self) -> Vec<Arc<Hosted>> {
        self.replicas.read().values().cloned().collect()
    }

    /// Runs `task` until the broker halts. It may be called from any thread.
    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        // A child token, so that tasks do not contend for one lock each time they are polled.
        self.runtime.spawn(self.halt.child_token().run_until_cancelled_owned(task));
    }

    /// Runs `task` until `end` is cancelled, or the broker halts.
    pub(crate) fn spawn_until(
        &self,
        end: &CancellationToken,
        task: impl Future<Output = ()> + Send + 'static,
    ) {
        let task = end.clone().run_until_cancelled_owned(task);
        self.spawn(async { _ = task.await });
    }

    /// Ends the broker without a clean shutdown.
    pub(crate) fn fail(&self, error: Error) {
        self.failure.lock().get_or_insert(error);
        self.halt.cancel();
    }
}
