//! Which processes belong to this coordinator, so that it dials no others.
//!
//! The addresses in the state prove nothing: if the state is a copy, they lead to the original's
//! brokers and coordinator. A broker belongs here if it has asked this coordinator to register it,
//! or if the name of the cluster's brokers resolves to its address.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use millrace_coordinator_core::MAX_BROKERS;
use millrace_ids::{BrokerId, Incarnation};
use millrace_metadata::BrokerRegistration;
use millrace_rpc::resolve;
use parking_lot::RwLock;

use crate::Options;

const RESOLVE_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(crate) struct OwnProcesses(RwLock<Known>);

#[derive(Debug, Default)]
struct Known {
    /// The last few processes that have asked to register under each broker id, the latest last.
    applicants: BTreeMap<BrokerId, Vec<(Incarnation, SocketAddr)>>,
    /// What the brokers' name last resolved to.
    broker_addresses: BTreeSet<IpAddr>,
    /// What the coordinators' names last resolved to.
    coordinators: Vec<SocketAddr>,
}

impl OwnProcesses {
    pub(crate) fn note_applicant(&self, broker: &BrokerRegistration) {
        /// The registered process, and others that wait to replace it.
        const MAX_PER_ID: usize = 4;
        let applicants = &mut self.0.write().applicants;
        if applicants.len() < 2 * MAX_BROKERS || applicants.contains_key(&broker.id) {
            let processes = applicants.entry(broker.id).or_default();
            processes.retain(|(incarnation, _)| *incarnation != broker.incarnation);
            processes.push((broker.incarnation, broker.peer_address));
            processes.drain(..processes.len().saturating_sub(MAX_PER_ID));
        }
    }

    pub(crate) fn is_broker(&self, id: BrokerId, process: Incarnation, at: SocketAddr) -> bool {
        let known = self.0.read();
        known.broker_addresses.contains(&at.ip())
            || known.applicants.get(&id).is_some_and(|all| all.contains(&(process, at)))
    }

    /// Whether one of this coordinator's brokers listens there, or did.
    pub(crate) fn is_broker_address(&self, address: SocketAddr) -> bool {
        let known = self.0.read();
        known.broker_addresses.contains(&address.ip())
            || known.applicants.values().flatten().any(|&(_, at)| at == address)
    }

    /// This coordinator is among them, unless the names have not caught up with it yet.
    pub(crate) fn coordinators(&self) -> Vec<SocketAddr> {
        self.0.read().coordinators.clone()
    }

    /// A name that does not resolve keeps its last addresses.
    pub(crate) async fn resolve(&self, options: &Options) {
        let (brokers, mut coordinators) =
            tokio::join!(resolve(&options.brokers), resolve(&options.peers));
        if options.peers.is_empty() {
            coordinators.push(options.listen);
        }
        let mut known = self.0.write();
        if !brokers.is_empty() {
            known.broker_addresses = brokers.iter().map(SocketAddr::ip).collect();
        }
        if !coordinators.is_empty() {
            known.coordinators = coordinators;
        }
    }

    pub(crate) async fn keep_resolving(&self, options: &Options) {
        loop {
            tokio::time::sleep(RESOLVE_INTERVAL).await;
            self.resolve(options).await;
        }
    }
}
