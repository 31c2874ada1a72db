//! Adds the runtime's metrics to the page that Prometheus scrapes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use millrace_bucket::BucketMetrics;
use millrace_metadata::settings::{OFFSETS_TOPIC, TRANSACTIONS_TOPIC};
use millrace_metrics::Page;
use millrace_metrics::catalog::broker::*;
use millrace_metrics::catalog::object_storage::PENDING_BYTES;

use crate::corruption_counts::CorruptionCounts;
use crate::groups::GroupCoordinators;
use crate::metadata_cache::MetadataCache;
use crate::replica::{Replicas, TrafficByTopic};
use crate::replication::ReplicationThrottle;
use crate::storage::{DiskIo, FreeSpace};
use crate::tier::LedPartitions;
use crate::transactions::TransactionCoordinators;

/// The label for all topics beyond the limit on series. No topic can have this name.
const OVERFLOW_LABEL: &str = "(other)";

#[derive(Debug)]
pub(crate) struct RuntimeMetrics {
    pub(crate) metadata: Arc<MetadataCache>,
    pub(crate) replicas: Arc<Replicas>,
    pub(crate) traffic: Arc<TrafficByTopic>,
    pub(crate) sending: Arc<ReplicationThrottle>,
    pub(crate) receiving: Arc<ReplicationThrottle>,
    pub(crate) disk: Arc<DiskIo>,
    pub(crate) free_space: Arc<FreeSpace>,
    pub(crate) corruption: Arc<CorruptionCounts>,
    pub(crate) bucket: Arc<BucketMetrics>,
    pub(crate) led_partitions: Arc<LedPartitions>,
    pub(crate) groups: Arc<GroupCoordinators>,
    pub(crate) transactions: Arc<TransactionCoordinators>,
}

impl RuntimeMetrics {
    pub(crate) async fn report(&self, page: &mut Page) {
        let id = self.metadata.broker_id();
        for (direction, throttle) in [("sent", &self.sending), ("received", &self.receiving)] {
            page.counter(REPLICATION_BYTES, [&id, &direction], throttle.total_bytes.get() as f64);
            page.counter(THROTTLED_BYTES, [&id, &direction], throttle.throttled_bytes.get() as f64);
            page.gauge(THROTTLE, [&id, &direction], throttle.bytes_per_second().get() as f64);
        }
        if let size_bytes @ 1.. = self.free_space.total_bytes() {
            page.gauge(VOLUME_SIZE, [&id], size_bytes as f64);
            page.gauge(VOLUME_AVAILABLE, [&id], self.free_space.writable_bytes() as f64);
        }
        page.histogram(DISK_WRITE_DURATION, [&id], self.disk.write_durations());
        page.gauge(CORRUPT_RANGES, [&id], self.corruption.corrupt_ranges().into());
        page.counter(REPAIRED_RANGES, [&id], self.corruption.repaired_ranges.get() as f64);
        page.counter(SCRUBBED_BYTES, [&id], self.corruption.scrubbed_bytes.get() as f64);
        for (topic, count) in [
            (OFFSETS_TOPIC, self.groups.unreadable_partitions()),
            (TRANSACTIONS_TOPIC, self.transactions.unreadable_partitions()),
        ] {
            page.gauge(UNREADABLE_COORDINATOR_PARTITIONS, [&id, &topic], count as f64);
        }
        self.bucket.report(&id, page);
        if let Some(size_bytes) = self.led_partitions.waiting_bytes() {
            page.gauge(PENDING_BYTES, [&id], size_bytes as f64);
        }
        self.report_replicas(page).await;
    }

    async fn report_replicas(&self, page: &mut Page) {
        let (id, replicas) = (self.metadata.broker_id(), self.replicas.all());
        // The key `None` stands for all topics that share the overflow counters.
        let (mut sizes, mut omitted_topics) = (BTreeMap::<_, u64>::new(), BTreeSet::new());
        let mut failed_count = 0;
        for replica in &replicas {
            let (size_bytes, has_failed) = replica.with(|replica| {
                (replica.log().map_or(0, |log| log.size_bytes()), replica.has_failed())
            });
            let topic = replica.id().topic;
            let is_omitted = Arc::ptr_eq(replica.traffic(), &self.traffic.overflow);
            if is_omitted {
                omitted_topics.insert(topic);
            }
            *sizes.entry((!is_omitted).then_some(topic)).or_default() += size_bytes;
            failed_count += u32::from(has_failed);
            tokio::task::consume_budget().await;
        }
        page.gauge(REPLICAS, [&id], replicas.len() as f64);
        page.gauge(
            LEADERS,
            [&id],
            replicas.iter().filter(|replica| replica.is_leader()).count() as f64,
        );
        page.gauge(FAILED_REPLICAS, [&id], failed_count.into());
        page.gauge(OMITTED, [&id, &"topic"], omitted_topics.len() as f64);

        let (image, counters) = (self.metadata.image(), self.traffic.snapshot());
        for (topic, size_bytes) in sizes {
            let series = match topic {
                Some(topic) => {
                    image.topic(topic).map(|topic| &*topic.name).zip(counters.get(&topic))
                }
                None => Some((OVERFLOW_LABEL, &self.traffic.overflow)),
            };
            let Some((name, traffic)) = series else { continue };
            page.gauge(LOG_SIZE, [&id, &name], size_bytes as f64);
            page.counter(PRODUCED_RECORDS, [&id, &name], traffic.produced_records.get() as f64);
            page.counter(PRODUCED_BYTES, [&id, &name], traffic.produced_bytes.get() as f64);
            page.counter(FETCHED_BYTES, [&id, &name], traffic.fetched_bytes.get() as f64);
        }
    }
}
