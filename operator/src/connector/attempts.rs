//! Remembers recent requests to Connect. Each status write triggers a pass, which must not repeat
//! them.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use millrace_crds::StreamConnector;
use parking_lot::Mutex;

use crate::condition::{Condition, State};

/// Longer than any interval that a change's time is compared with.
const KEPT_FOR: Duration = Duration::from_secs(60);
/// Connect checks settings against the systems that they name, and those may have been fixed since.
const RETRY_REJECTED_AFTER: Duration = Duration::from_secs(30);
const RETRY_UNAVAILABLE_AFTER: Duration = Duration::from_secs(2);

/// The keys are the StreamConnectors' uids.
#[derive(Default)]
pub(crate) struct Attempts {
    changes: Mutex<BTreeMap<Option<String>, Instant>>,
    rejections: Mutex<BTreeMap<Option<String>, RejectedConfig>>,
}

struct RejectedConfig {
    generation: Option<i64>,
    condition: Condition,
    until: Instant,
}

impl Attempts {
    pub(super) fn record_change(&self, connector: &StreamConnector) {
        let mut changes = self.changes.lock();
        changes.retain(|_, at| at.elapsed() < KEPT_FOR);
        changes.insert(connector.metadata.uid.clone(), Instant::now());
    }

    pub(super) fn since_change(&self, connector: &StreamConnector) -> Duration {
        self.changes.lock().get(&connector.metadata.uid).map_or(Duration::MAX, Instant::elapsed)
    }

    pub(super) fn record_rejection(&self, connector: &StreamConnector, condition: Condition) {
        let is_final = condition.state == State::Stalled;
        let pause = if is_final { RETRY_REJECTED_AFTER } else { RETRY_UNAVAILABLE_AFTER };
        let (mut rejections, now) = (self.rejections.lock(), Instant::now());
        rejections.retain(|_, rejection| now < rejection.until);
        let generation = connector.metadata.generation;
        let rejection = RejectedConfig { generation, condition, until: now + pause };
        rejections.insert(connector.metadata.uid.clone(), rejection);
    }

    /// Connect's rejection of the current settings, while it is too soon to send them again.
    pub(super) fn rejection(&self, connector: &StreamConnector) -> Option<Condition> {
        let rejections = self.rejections.lock();
        let rejection = rejections.get(&connector.metadata.uid)?;
        (rejection.generation == connector.metadata.generation && Instant::now() < rejection.until)
            .then(|| rejection.condition.clone())
    }
}
