//! Forgetting deleted topics once no volume has their files, so that the state stays small.
//!
//! A broker removes a topic's files only while the state says that the topic was deleted.

use std::collections::BTreeSet;
use std::sync::Arc;

use millrace_ids::{MetadataSequence, TopicId};
use millrace_metadata::{Change, ClusterState};

use crate::BrokerReports;
use crate::draft::Draft;

/// Deletions are forgotten in batches of this many, and as many later ones are kept. Those let a
/// volume that comes back from a recent snapshot clean up too.
const BATCH: usize = 1000;

#[derive(Debug, Default)]
pub(crate) struct DeletedTopics {
    /// The topics to forget next, and a sequence number at which all of them were deleted.
    batch: Option<(MetadataSequence, Arc<BTreeSet<TopicId>>)>,
}

impl DeletedTopics {
    pub(crate) fn make_due(&mut self, reports: &BrokerReports, draft: &mut Draft) {
        let deleted = draft.deleted_topics();
        let min_level = Change::ForgetDeletedTopics(Vec::new()).min_level();
        if deleted.len() < BATCH || !draft.format_level().allows(min_level) {
            return;
        }
        let (sequence, batch) =
            self.batch.get_or_insert_with(|| (draft.latest_sequence(), deleted.clone()));
        if deleted.len() >= 2 * BATCH && is_purged(draft, reports, *sequence) {
            draft.change(Change::ForgetDeletedTopics(batch.iter().copied().collect()));
            self.batch = None;
        }
    }
}

fn is_purged(state: &ClusterState, reports: &BrokerReports, sequence: MetadataSequence) -> bool {
    let mut brokers = state.brokers().filter(|broker| !state.is_volume_lost(broker.volume));
    brokers
        .all(|broker| reports.of(broker).is_some_and(|report| report.purged_sequence >= sequence))
}
