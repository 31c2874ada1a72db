//! What was lately asked of Connect. Each write of a status brings a pass, which must not ask again.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use millrace_crds::StreamConnector;
use parking_lot::Mutex;

use crate::verdict::{State, Verdict};

/// Longer than anything here matters.
const KEPT_FOR: Duration = Duration::from_secs(60);
/// Connect checks settings against the systems that they name, which may have been mended.
const RETRY_REFUSED_AFTER: Duration = Duration::from_secs(30);
const RETRY_UNANSWERED_AFTER: Duration = Duration::from_secs(2);

/// By the StreamConnector's uid.
#[derive(Default)]
pub(crate) struct Attempts {
    changes: Mutex<BTreeMap<Option<String>, Instant>>,
    refusals: Mutex<BTreeMap<Option<String>, Refusal>>,
}

struct Refusal {
    generation: Option<i64>,
    verdict: Verdict,
    until: Instant,
}

impl Attempts {
    pub(super) fn note_change(&self, connector: &StreamConnector) {
        let mut changes = self.changes.lock();
        changes.retain(|_, at| at.elapsed() < KEPT_FOR);
        changes.insert(connector.metadata.uid.clone(), Instant::now());
    }

    pub(super) fn since_change(&self, connector: &StreamConnector) -> Duration {
        self.changes.lock().get(&connector.metadata.uid).map_or(Duration::MAX, Instant::elapsed)
    }

    pub(super) fn note_refusal(&self, connector: &StreamConnector, verdict: Verdict) {
        let is_final = verdict.state == State::Stalled;
        let pause = if is_final { RETRY_REFUSED_AFTER } else { RETRY_UNANSWERED_AFTER };
        let (mut refusals, now) = (self.refusals.lock(), Instant::now());
        refusals.retain(|_, it| now < it.until);
        let generation = connector.metadata.generation;
        let refusal = Refusal { generation, verdict, until: now + pause };
        refusals.insert(connector.metadata.uid.clone(), refusal);
    }

    /// Of these very settings, if it is too soon to send them again.
    pub(super) fn refusal(&self, connector: &StreamConnector) -> Option<Verdict> {
        let refusals = self.refusals.lock();
        let refusal = refusals.get(&connector.metadata.uid)?;
        (refusal.generation == connector.metadata.generation && Instant::now() < refusal.until)
            .then(|| refusal.verdict.clone())
    }
}
