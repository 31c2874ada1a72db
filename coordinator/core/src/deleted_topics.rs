//! Forgets deleted topics once no volume or bucket has their files, so that the cluster state stays small.
//!
//! A broker removes a topic's files only while the state records that the topic was deleted.

use std::collections::BTreeSet;
use std::sync::Arc;

use millrace_ids::{MetadataSequence, TopicId};
use millrace_metadata::{Change, ClusterState};

use crate::broker_reports::BrokerReports;
use crate::draft::Draft;
use crate::object_storage::BucketMonitor;

/// Deletions are forgotten in batches of this size, and as many later ones are kept. The kept ones
/// let a volume that is restored from a recent snapshot remove its files too.
const BATCH_SIZE: usize = 1000;

#[derive(Debug, Default)]
pub(crate) struct DeletedTopics {
    /// The topics to forget next, and a sequence number by which all of them had been deleted.
    batch: Option<(MetadataSequence, Arc<BTreeSet<TopicId>>)>,
}

impl DeletedTopics {
    pub(crate) fn forget_purged(
        &mut self,
        reports: &BrokerReports,
        bucket: &BucketMonitor,
        draft: &mut Draft,
    ) {
        let deleted = draft.deleted_topics();
        let min_level = Change::ForgetDeletedTopics(Vec::new()).min_level();
        if deleted.len() < BATCH_SIZE || !draft.format_level().allows(min_level) {
            return;
        }
        let (sequence, batch) =
            self.batch.get_or_insert_with(|| (draft.latest_sequence(), deleted.clone()));
        if deleted.len() >= 2 * BATCH_SIZE
            && is_purged(draft, reports, *sequence)
            && bucket.has_purged(batch)
        {
            draft.apply(Change::ForgetDeletedTopics(batch.iter().copied().collect()));
            self.batch = None;
        }
    }
}

/// Returns whether every broker has removed the files of the topics deleted up to `sequence`.
fn is_purged(state: &ClusterState, reports: &BrokerReports, sequence: MetadataSequence) -> bool {
    let mut brokers = state.brokers().filter(|broker| !state.is_volume_lost(broker.volume));
    brokers
        .all(|broker| reports.get(broker).is_some_and(|report| report.purged_sequence >= sequence))
}
