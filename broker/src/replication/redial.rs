//! What a follower makes of one stream's end after another: when to dial again, and what is news.

use std::time::Duration;

use millrace_ids::BrokerEpoch;

const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

pub(super) struct Redial {
    pause: Duration,
    /// The leader's process whose hanging up is known.
    hung_up: Option<BrokerEpoch>,
}

impl Redial {
    pub(super) fn new() -> Redial {
        Redial { pause: FIRST_PAUSE, hung_up: None }
    }

    /// Returns the pause before the next attempt.
    pub(super) fn handle_end(&mut self, lasted: Duration) -> Duration {
        if lasted > LONGEST_PAUSE {
            *self = Redial::new();
        } else {
            self.pause = (self.pause * 2).min(LONGEST_PAUSE);
        }
        self.pause
    }

    /// Returns whether it is news. A leader that goes on refusing, while no coordinator is there to
    /// replace it, must not hold up Metadata for ever.
    pub(super) fn handle_hang_up(&mut self, leader: BrokerEpoch) -> bool {
        self.hung_up.replace(leader) != Some(leader)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hang_up_is_news_once_for_each_process_and_each_stream_that_lasted() {
        let mut redial = Redial::new();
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
            let pause = redial.handle_end(Duration::from_millis(lasted_ms));
            let found = (pause.as_millis(), redial.handle_hang_up(BrokerEpoch(epoch)));
            assert_eq!(found, (pause_ms, is_news), "epoch {epoch}, after {lasted_ms} ms");
        }
    }
}
