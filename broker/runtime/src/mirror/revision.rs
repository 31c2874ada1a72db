//! What a broker knows about each mirror that it runs.

use std::collections::BTreeMap;
use std::sync::Arc;

use millrace_ids::BrokerId;
use millrace_metadata::mirror::{Mirror, NameFilter, Phase};
use millrace_metrics::Page;
use millrace_metrics::catalog::mirror::{FETCHED_BYTES, PAUSED, TOPIC_LAG_RECORDS};
use parking_lot::Mutex;

use super::source::Source;
use super::source_states::SourceStates;
use super::throttle::FetchThrottle;

/// One revision of a mirror's spec, with the state that its tasks on this broker share.
#[derive(Debug)]
pub(super) struct MirrorRevision {
    pub(super) mirror: Arc<Mirror>,
    pub(super) topics: NameFilter,
    pub(super) groups: NameFilter,
    pub(super) source: Source,
    pub(super) source_states: Arc<SourceStates>,
    pub(super) throttle: Arc<FetchThrottle>,
    /// The lag of each topic in records. It is empty unless this broker is the mirror supervisor.
    pub(super) topic_lags: Mutex<Vec<(Arc<str>, u64)>>,
}

/// The current revision of each mirror that is not promoted, by the mirror's name.
#[derive(Debug, Default)]
pub(crate) struct MirrorRevisions(Mutex<BTreeMap<String, Arc<MirrorRevision>>>);

impl MirrorRevisions {
    pub(super) fn get(&self, name: &str) -> Option<Arc<MirrorRevision>> {
        self.0.lock().get(name).cloned()
    }

    pub(super) fn replace(&self, revisions: BTreeMap<String, Arc<MirrorRevision>>) {
        *self.0.lock() = revisions;
    }

    pub(crate) fn report(&self, broker: BrokerId, page: &mut Page) {
        let revisions = self.0.lock().clone();
        for (name, revision) in revisions {
            let fetched_bytes = revision.throttle.fetched_bytes().get();
            let is_paused = revision.mirror.phase() == Phase::Paused;
            page.counter(FETCHED_BYTES, [&broker, &name], fetched_bytes as f64);
            page.gauge(PAUSED, [&broker, &name], is_paused.into());
            for (topic, records) in revision.topic_lags.lock().iter() {
                page.gauge(TOPIC_LAG_RECORDS, [&name, topic], *records as f64);
            }
        }
    }
}
