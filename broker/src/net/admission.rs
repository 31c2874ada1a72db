//! Decides whether a new connection is served, or closed at once.

use std::net::SocketAddr;
use std::sync::Arc;

use millrace_broker_runtime::{ClientGate, Foundation, MetadataCache};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;

/// All listeners share these limits.
#[derive(Debug)]
pub(super) struct Admission {
    metadata: Arc<MetadataCache>,
    client_gate: Arc<ClientGate>,
    max_connections: usize,
    connections: Arc<Semaphore>,
    /// On a broker that authenticates, anonymous clients may take half of the connections, and
    /// handshakes a quarter. That leaves a quarter for authenticated clients.
    anonymous_connections: Arc<Semaphore>,
}

/// A connection counts against the limits until its permit is dropped.
pub(super) struct ConnectionPermit {
    /// This is cancelled when the broker sends its clients elsewhere.
    pub(super) disconnect: CancellationToken,
    _permits: (OwnedSemaphorePermit, Option<OwnedSemaphorePermit>),
}

impl Admission {
    pub(super) fn new(foundation: &Foundation, max_connections: usize) -> Admission {
        Admission {
            metadata: foundation.metadata.clone(),
            client_gate: foundation.client_gate.clone(),
            max_connections,
            connections: Arc::new(Semaphore::new(max_connections)),
            anonymous_connections: Arc::new(Semaphore::new(max_connections / 2)),
        }
    }

    pub(super) fn admit(&self, peer: SocketAddr, is_anonymous: bool) -> Option<ConnectionPermit> {
        // An unregistered broker's metadata may be outdated, so the client is better off with another.
        self.metadata.identity()?;
        let disconnect = self.client_gate.admit()?;
        let Ok(connection) = self.connections.clone().try_acquire_owned() else {
            tracing::warn!(%peer, "rejecting a client: {} are connected", self.max_connections);
            return None;
        };
        let mut anonymous = None;
        if is_anonymous {
            let Ok(permit) = self.anonymous_connections.clone().try_acquire_owned() else {
                tracing::warn!(%peer, "rejecting a client: anonymous clients have half of all connections");
                return None;
            };
            anonymous = Some(permit);
        }
        Some(ConnectionPermit { disconnect, _permits: (connection, anonymous) })
    }
}
