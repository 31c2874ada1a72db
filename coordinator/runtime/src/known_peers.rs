//! Tracks which processes belong to this cluster, so that the coordinator dials no others.
//!
//! The addresses in the cluster state prove nothing: if the cluster was cloned from snapshots, they
//! lead to the original's brokers and coordinator. A broker belongs to this cluster if it has asked
//! this coordinator to register it, or if the name of the cluster's brokers resolves to its address.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use futures::future::join;
use millrace_coordinator_core::MAX_BROKERS;
use millrace_ids::{BrokerId, Incarnation};
use millrace_metadata::BrokerRegistration;
use millrace_rpc::Network;
use millrace_runtime::Runtime;
use parking_lot::RwLock;

use crate::config::Config;

const RESOLVE_INTERVAL: Duration = Duration::from_secs(1);
/// Enough for the registered process, and others that wait to replace it.
const MAX_PROCESSES_PER_BROKER: usize = 4;

#[derive(Debug, Default)]
pub(crate) struct KnownPeers(RwLock<Peers>);

#[derive(Debug, Default)]
struct Peers {
    /// The last few processes that have asked to register under each broker id, oldest first.
    broker_processes: BTreeMap<BrokerId, Vec<(Incarnation, SocketAddr)>>,
    /// The addresses that the brokers' names last resolved to.
    broker_addresses: BTreeSet<IpAddr>,
    /// The addresses that the coordinators' names last resolved to.
    coordinators: Vec<SocketAddr>,
}

impl KnownPeers {
    /// Records a process that has asked to register, whether or not the request succeeds.
    pub(crate) fn add_broker(&self, broker: &BrokerRegistration) {
        let known = &mut self.0.write().broker_processes;
        if known.len() >= 2 * MAX_BROKERS && !known.contains_key(&broker.id) {
            return;
        }
        let processes = known.entry(broker.id).or_default();
        processes.retain(|(incarnation, _)| *incarnation != broker.incarnation);
        processes.push((broker.incarnation, broker.peer_address));
        processes.drain(..processes.len().saturating_sub(MAX_PROCESSES_PER_BROKER));
    }

    pub(crate) fn is_broker(
        &self,
        id: BrokerId,
        incarnation: Incarnation,
        address: SocketAddr,
    ) -> bool {
        let peers = self.0.read();
        let processes = peers.broker_processes.get(&id);
        peers.broker_addresses.contains(&address.ip())
            || processes.is_some_and(|processes| processes.contains(&(incarnation, address)))
    }

    /// Returns whether one of this cluster's brokers listens on `address`, or used to.
    pub(crate) fn is_broker_address(&self, address: SocketAddr) -> bool {
        let peers = self.0.read();
        peers.broker_addresses.contains(&address.ip())
            || peers.broker_processes.values().flatten().any(|&(_, known)| known == address)
    }

    /// Returns the coordinators' addresses. They include this coordinator's, once DNS lists it.
    pub(crate) fn coordinators(&self) -> Vec<SocketAddr> {
        self.0.read().coordinators.clone()
    }
}

/// Resolves the configured names of the brokers and coordinators into [`KnownPeers`].
pub(crate) struct PeerResolver {
    network: Arc<dyn Network>,
    peers: Arc<KnownPeers>,
    broker_names: Vec<String>,
    coordinator_names: Vec<String>,
    own_address: SocketAddr,
}

impl PeerResolver {
    pub(crate) fn new(network: Arc<dyn Network>, peers: Arc<KnownPeers>, config: &Config) -> Self {
        PeerResolver {
            network,
            peers,
            broker_names: config.brokers.clone(),
            coordinator_names: config.peers.clone(),
            own_address: config.listen,
        }
    }

    /// Resolves the names once. Names that do not resolve keep their last addresses.
    pub(crate) async fn resolve(&self) {
        let brokers = self.network.resolve(&self.broker_names);
        let coordinators = self.network.resolve(&self.coordinator_names);
        let (brokers, mut coordinators) = join(brokers, coordinators).await;
        if self.coordinator_names.is_empty() {
            coordinators.push(self.own_address);
        }
        let mut peers = self.peers.0.write();
        if !brokers.is_empty() {
            peers.broker_addresses = brokers.iter().map(SocketAddr::ip).collect();
        }
        if !coordinators.is_empty() {
            peers.coordinators = coordinators;
        }
    }

    pub(crate) async fn run(self, runtime: Arc<dyn Runtime>) {
        loop {
            runtime.sleep(RESOLVE_INTERVAL).await;
            self.resolve().await;
        }
    }
}
