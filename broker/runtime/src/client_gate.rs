//! Sends clients to other brokers while this broker's metadata is outdated.
//!
//! A client asks for metadata on a connection that it already has. If that connection leads to a
//! broker that never learns of the new leaders, the client waits for ever.

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

/// Cancelling the token ends the clients' connections. It stays cancelled while the gate is closed.
#[derive(Debug, Default)]
pub struct ClientGate(Mutex<CancellationToken>);

impl ClientGate {
    /// Returns the token that ends a new client's connection, or `None` if the gate is closed.
    pub fn admit(&self) -> Option<CancellationToken> {
        Some(self.0.lock().child_token()).filter(|token| !token.is_cancelled())
    }

    /// Closing the gate ends all connections, and rejects new ones.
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
    pub(crate) fn disconnect_all(&self) {
        let mut clients = self.0.lock();
        if !clients.is_cancelled() {
            std::mem::take(&mut *clients).cancel();
        }
    }
}
