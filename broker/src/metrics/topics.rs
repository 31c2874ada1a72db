//! Each topic's traffic and size.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use millrace_ids::TopicId;
use millrace_metadata::ClusterState;
use millrace_metrics::catalog::broker::*;
use millrace_metrics::{Counter, Page};
use parking_lot::Mutex;

use crate::node::Node;

const MAX_TOPICS: usize = 1000;
/// No topic can have this name.
const OTHER: &str = "(other)";

/// A replica keeps the counters that it was opened with, so that none ever falls.
#[derive(Debug, Default)]
pub(crate) struct Topics {
    own: Mutex<HashMap<TopicId, Arc<Traffic>>>,
    /// Of all that came when the cap was reached.
    other: Arc<Traffic>,
}

#[derive(Debug, Default)]
pub(crate) struct Traffic {
    pub(crate) produced_records: Counter,
    pub(crate) produced_bytes: Counter,
    pub(crate) fetched_bytes: Counter,
}

impl Topics {
    pub(crate) fn traffic(&self, topic: TopicId) -> Arc<Traffic> {
        let mut own = self.own.lock();
        if own.len() >= MAX_TOPICS && !own.contains_key(&topic) {
            return self.other.clone();
        }
        own.entry(topic).or_default().clone()
    }

    pub(crate) fn forget_deleted(&self, state: &ClusterState) {
        self.own.lock().retain(|&id, _| !state.is_topic_deleted(id));
    }

    pub(super) async fn report(&self, node: &Arc<Node>, page: &mut Page) {
        let (id, replicas) = (node.id, node.all_replicas());
        let (mut sizes, mut omitted) = (HashMap::<_, u64>::new(), HashSet::new());
        let mut failed = 0;
        for hosted in &replicas {
            let (size_bytes, has_failed) = hosted
                .with(node, |it| (it.log().map_or(0, |log| log.size_bytes()), it.has_failed()));
            let (topic, is_omitted) =
                (hosted.id().topic, Arc::ptr_eq(&hosted.traffic, &self.other));
            omitted.extend(is_omitted.then_some(topic));
            *sizes.entry((!is_omitted).then_some(topic)).or_default() += size_bytes;
            failed += u32::from(has_failed);
            tokio::task::consume_budget().await;
        }
        page.gauge(REPLICAS, [&id], replicas.len() as f64);
        page.gauge(LEADERS, [&id], replicas.iter().filter(|it| it.is_leading()).count() as f64);
        page.gauge(FAILED_REPLICAS, [&id], failed.into());
        page.gauge(OMITTED, [&id, &"topic"], omitted.len() as f64);

        let (state, own) = (node.state(), self.own.lock().clone());
        for (topic, size_bytes) in sizes {
            let shown = match topic {
                Some(topic) => state.topic(topic).map(|it| &*it.name).zip(own.get(&topic)),
                None => Some((OTHER, &self.other)),
            };
            let Some((name, traffic)) = shown else { continue };
            page.gauge(LOG_SIZE, [&id, &name], size_bytes as f64);
            page.counter(PRODUCED_RECORDS, [&id, &name], traffic.produced_records.get() as f64);
            page.counter(PRODUCED_BYTES, [&id, &name], traffic.produced_bytes.get() as f64);
            page.counter(FETCHED_BYTES, [&id, &name], traffic.fetched_bytes.get() as f64);
        }
    }
}
