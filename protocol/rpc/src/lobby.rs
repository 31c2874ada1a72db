//! Bounds the connections that have not yet shown that they are wanted.

use std::collections::VecDeque;

use tokio::sync::oneshot;
use tokio::time::{Instant, timeout_at};

use crate::HANDSHAKE_TIMEOUT;

const CAPACITY: usize = 256;

/// When it is full the oldest leaves, so silent connections cannot keep a health check out.
#[derive(Default)]
pub(crate) struct Lobby {
    waiting: VecDeque<oneshot::Sender<()>>,
}

impl Lobby {
    pub(crate) fn enter(&mut self) -> Ticket {
        self.waiting.retain(|ticket| !ticket.is_closed());
        if self.waiting.len() == CAPACITY {
            self.waiting.pop_front();
        }
        let (sender, evicted) = oneshot::channel();
        self.waiting.push_back(sender);
        Ticket { evicted, deadline: Instant::now() + HANDSHAKE_TIMEOUT }
    }
}

/// A place in the lobby, given up when dropped.
pub(crate) struct Ticket {
    evicted: oneshot::Receiver<()>,
    deadline: Instant,
}

impl Ticket {
    /// `None` if the time runs out or the place is needed first; the ticket is then spent.
    pub(crate) async fn during<T>(&mut self, step: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            done = step => Some(done),
            _ = timeout_at(self.deadline, &mut self.evicted) => None,
        }
    }
}
