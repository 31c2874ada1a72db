//! Bounds the connections that have not yet shown that they are wanted.

use std::collections::VecDeque;

use tokio::sync::oneshot;
use tokio::time::{Duration, Instant, timeout_at};

/// When it is full the oldest leaves, so silent connections cannot keep a wanted one out.
#[derive(Debug)]
pub struct HandshakeLimiter {
    waiting: VecDeque<oneshot::Sender<()>>,
    capacity: usize,
    patience: Duration,
}

impl Default for HandshakeLimiter {
    fn default() -> HandshakeLimiter {
        HandshakeLimiter::new(256, crate::HANDSHAKE_TIMEOUT)
    }
}

impl HandshakeLimiter {
    pub fn new(capacity: usize, patience: Duration) -> HandshakeLimiter {
        HandshakeLimiter { waiting: VecDeque::new(), capacity, patience }
    }

    pub fn admit(&mut self) -> HandshakePermit {
        self.waiting.retain(|ticket| !ticket.is_closed());
        if self.waiting.len() >= self.capacity {
            self.waiting.pop_front();
        }
        let (sender, evicted) = oneshot::channel();
        self.waiting.push_back(sender);
        HandshakePermit { evicted, deadline: Instant::now() + self.patience }
    }
}

/// A place in the lobby, given up when dropped.
#[derive(Debug)]
pub struct HandshakePermit {
    evicted: oneshot::Receiver<()>,
    deadline: Instant,
}

impl HandshakePermit {
    /// `None` if the time runs out or the place is needed first; the ticket is then spent.
    pub async fn run<T>(&mut self, step: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            done = step => Some(done),
            _ = timeout_at(self.deadline, &mut self.evicted) => None,
        }
    }
}
