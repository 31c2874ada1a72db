//! Each topic's traffic counters.

use std::collections::BTreeMap;
use std::sync::Arc;

use millrace_ids::TopicId;
use millrace_metadata::ClusterState;
use millrace_metrics::Counter;
use parking_lot::Mutex;

const MAX_TOPICS: usize = 1000;

/// Traffic counters, shared by all local replicas of a topic.
#[derive(Debug, Default)]
pub struct Traffic {
    pub produced_records: Counter,
    pub produced_bytes: Counter,
    pub fetched_bytes: Counter,
}

/// A replica keeps the counters that it was opened with, so that no counter ever decreases.
#[derive(Debug, Default)]
pub(crate) struct TrafficByTopic {
    topics: Mutex<BTreeMap<TopicId, Arc<Traffic>>>,
    /// All topics that were opened after the limit was reached share these counters.
    pub(crate) overflow: Arc<Traffic>,
}

impl TrafficByTopic {
    pub(crate) fn counters_for(&self, topic: TopicId) -> Arc<Traffic> {
        let mut topics = self.topics.lock();
        if topics.len() >= MAX_TOPICS && !topics.contains_key(&topic) {
            return self.overflow.clone();
        }
        topics.entry(topic).or_default().clone()
    }

    pub(crate) fn forget_deleted(&self, image: &ClusterState) {
        self.topics.lock().retain(|&id, _| !image.is_topic_deleted(id));
    }

    pub(crate) fn snapshot(&self) -> BTreeMap<TopicId, Arc<Traffic>> {
        self.topics.lock().clone()
    }
}
