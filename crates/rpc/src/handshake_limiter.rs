//! Limits the number and the duration of connections that have not finished their handshake.

use std::collections::VecDeque;

use tokio::sync::oneshot;
use tokio::time::{Duration, Instant, timeout_at};

/// When the limiter is full, it evicts the oldest handshake. Idle connections therefore cannot keep
/// a legitimate client out.
#[derive(Debug)]
pub struct HandshakeLimiter {
    /// One sender for each permit, the oldest first. Dropping a sender evicts its permit.
    in_progress: VecDeque<oneshot::Sender<()>>,
    capacity: usize,
    timeout: Duration,
}

impl Default for HandshakeLimiter {
    fn default() -> HandshakeLimiter {
        HandshakeLimiter::new(256, crate::HANDSHAKE_TIMEOUT)
    }
}

impl HandshakeLimiter {
    pub fn new(capacity: usize, timeout: Duration) -> HandshakeLimiter {
        HandshakeLimiter { in_progress: VecDeque::new(), capacity, timeout }
    }

    /// Returns a permit for a new connection, and evicts the oldest one if the limiter is full.
    pub fn admit(&mut self) -> HandshakePermit {
        self.in_progress.retain(|sender| !sender.is_closed());
        if self.in_progress.len() >= self.capacity {
            self.in_progress.pop_front();
        }
        let (sender, evicted) = oneshot::channel();
        self.in_progress.push_back(sender);
        HandshakePermit { evicted, deadline: Instant::now() + self.timeout }
    }
}

/// Allows one connection to do its handshake. Drop it when the handshake is complete.
#[derive(Debug)]
pub struct HandshakePermit {
    evicted: oneshot::Receiver<()>,
    deadline: Instant,
}

impl HandshakePermit {
    /// Runs one step of the handshake. Returns `None` if the permit expires or is evicted first,
    /// after which the permit must not be used again.
    pub async fn run<T>(&mut self, step: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            output = step => Some(output),
            _ = timeout_at(self.deadline, &mut self.evicted) => None,
        }
    }
}
