//! Decides when a follower reconnects to its leader, and whether a refused connection is news.

use std::time::Duration;

use millrace_ids::BrokerEpoch;

const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

pub(super) struct ReconnectBackoff {
    pause: Duration,
    /// The leader's process that is already known to refuse connections.
    refusing: Option<BrokerEpoch>,
}

impl ReconnectBackoff {
    pub(super) fn new() -> ReconnectBackoff {
        ReconnectBackoff { pause: FIRST_PAUSE, refusing: None }
    }

    /// Takes how long a stream lasted, and returns the pause before the next attempt.
    pub(super) fn handle_stream_ended(&mut self, lasted: Duration) -> Duration {
        if lasted > LONGEST_PAUSE {
            *self = ReconnectBackoff::new();
        } else {
            self.pause = (self.pause * 2).min(LONGEST_PAUSE);
        }
        self.pause
    }

    /// Returns whether the disconnection is news. A leader that keeps refusing connections, while no
    /// coordinator is there to replace it, must not delay Metadata responses for ever.
    pub(super) fn handle_disconnected(&mut self, leader: BrokerEpoch) -> bool {
        self.refusing.replace(leader) != Some(leader)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_disconnection_is_news_once_for_each_process_and_each_stream_that_lasted() {
        let mut backoff = ReconnectBackoff::new();
        // The leader's epoch and the stream's life; then the pause, and whether it is news.
        for (epoch, lasted_ms, pause_ms, is_news) in [
            (7, 1, 40, true),
            (7, 0, 80, false),
            (7, 500, 160, false),
            (8, 0, 320, true),
            (8, 0, 500, false),
            (8, 501, 20, true),
            (8, 0, 40, false),
        ] {
            let pause = backoff.handle_stream_ended(Duration::from_millis(lasted_ms));
            let found = (pause.as_millis(), backoff.handle_disconnected(BrokerEpoch(epoch)));
            assert_eq!(found, (pause_ms, is_news), "epoch {epoch}, after {lasted_ms} ms");
        }
    }
}
