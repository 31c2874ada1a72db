//! Sending clients to other brokers while this one's metadata is outdated.
//!
//! A client asks for metadata on a connection that it already has. If that leads to a broker that
//! never learns who has taken over from it, the client waits for ever.

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

/// The token ends the clients' connections. It stays cancelled while the gate is closed.
#[derive(Debug, Default)]
pub(crate) struct ClientGate(Mutex<CancellationToken>);

impl ClientGate {
    /// What ends a new client's connection, or `None` if the client must be turned away.
    pub(crate) fn admit(&self) -> Option<CancellationToken> {
        Some(self.0.lock().child_token()).filter(|token| !token.is_cancelled())
    }

    /// Closing the gate ends all connections, and turns new ones away.
    pub(crate) fn set_closed(&self, is_closed: bool) {
        let mut clients = self.0.lock();
        match (is_closed, clients.is_cancelled()) {
            (true, false) => {
                tracing::error!(
                    "disconnecting clients, because this broker's metadata is outdated"
                );
                clients.cancel();
            }
            (false, true) => *clients = CancellationToken::new(),
            _ => {}
        }
    }

    /// Ends the present connections, and leaves the gate as it is.
    pub(super) fn disconnect_all(&self) {
        let mut clients = self.0.lock();
        if !clients.is_cancelled() {
            std::mem::take(&mut *clients).cancel();
        }
    }
}
