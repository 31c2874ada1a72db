//! Treats the volume as a cache: frees the oldest segments that the bucket has when space is short.
//! It also keeps the broker's report about object storage up to date.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use millrace_log::{SegmentSummary, SpaceLimits};
use millrace_metadata::ClusterState;

use super::led_partition::LedPartitions;
use super::reader::RemoteReader;
use super::worker::UploadContext;
use crate::replica::{LocalReplica, Replicas};
use crate::storage::FreeSpace;

const INTERVAL: Duration = Duration::from_secs(1);
/// Eviction begins once less than this share of the volume is available for records, and frees a
/// little more than is missing.
const MIN_AVAILABLE_PERCENT: u64 = 30;
const TARGET_AVAILABLE_PERCENT: u64 = 32;

#[derive(Debug)]
pub(crate) struct Evictor {
    pub(crate) context: Arc<UploadContext>,
    pub(crate) reader: Arc<RemoteReader>,
    pub(crate) replicas: Arc<Replicas>,
    pub(crate) partitions: Arc<LedPartitions>,
    pub(crate) free_space: Arc<FreeSpace>,
}

struct Candidate {
    replica: Arc<LocalReplica>,
    segment: SegmentSummary,
    is_uploaded: bool,
    is_active: bool,
}

impl Evictor {
    pub(crate) async fn run(self) {
        let access = &self.context.access;
        loop {
            if access.metadata.image().bucket().is_none() {
                access.status.clear();
                access.metadata.wait_for(|image| image.bucket().is_some()).await;
            }
            self.publish_report(&access.metadata.image()).await;
            self.reader.drop_idle_downloads();
            let (total_bytes, available_bytes) =
                (self.free_space.total_bytes(), self.free_space.writable_bytes());
            if available_bytes < total_bytes / 100 * MIN_AVAILABLE_PERCENT {
                self.evict(total_bytes / 100 * TARGET_AVAILABLE_PERCENT - available_bytes).await;
            }
            access.runtime.sleep(INTERVAL).await;
        }
    }

    /// The replicas have applied `image`, because it is published only after that.
    async fn publish_report(&self, image: &ClusterState) {
        let access = &self.context.access;
        if access.metadata.identity_in(image).is_none() {
            return;
        }
        let (mut count, mut topics) = (0, BTreeSet::new());
        for local in self.replicas.all() {
            local.with(|replica| match replica.log() {
                Some(log) if log.has_remote_history() => {
                    count += 1;
                    topics.insert(local.id().topic.0 as u64);
                }
                // A log that a job holds may come back with remote history. A failed one is emptied.
                None if !replica.has_failed() => count += 1,
                _ => {}
            });
            tokio::task::consume_budget().await;
        }
        access.status.publish(image.position().sequence, count, topics, access.runtime.now());
    }

    /// Evicts the oldest uploaded segments. If those are too few, it has more uploaded.
    async fn evict(&self, mut missing_bytes: u64) {
        let mut candidates = self.candidates().await;
        candidates
            .sort_by_key(|candidate| (!candidate.is_uploaded, candidate.segment.last_append_at));
        let earliest = self.context.clock.cluster_time().earliest;
        for Candidate { replica, segment, is_uploaded, is_active } in candidates {
            replica.with(|replica| {
                if is_active && !is_uploaded {
                    replica
                        .handle_space_limits(SpaceLimits { max_segment_bytes: 1, is_low: false });
                }
                replica.handle_eviction_due(segment.end_offset, earliest);
            });
            match self.partitions.get(replica.id()) {
                _ if is_uploaded => {}
                Some(led) => led.require_upload(segment.end_offset),
                None => _ = self.partitions.wanted_uploads.lock().insert(replica.id()),
            }
            missing_bytes = missing_bytes.saturating_sub(segment.size_bytes);
            if missing_bytes == 0 {
                return;
            }
            tokio::task::consume_budget().await;
        }
    }

    async fn candidates(&self) -> Vec<Candidate> {
        // A smaller active segment is not worth a file of its own, or a request.
        let min_active_bytes = self.context.limits.segment_bytes / 16;
        let mut candidates = Vec::new();
        for local in self.replicas.all() {
            local.with(|replica| {
                let Some(log) = replica.log().filter(|_| replica.view().may_evict()) else {
                    return;
                };
                let evictable_offset = replica.evictable_offset();
                let mut segments = log.segments().peekable();
                while let Some(segment) = segments.next() {
                    let (is_active, is_uploaded) =
                        (segments.peek().is_none(), segment.end_offset <= evictable_offset);
                    let min_bytes = if is_active && !is_uploaded { min_active_bytes } else { 0 };
                    if segment.size_bytes > min_bytes {
                        candidates.push(Candidate {
                            replica: local.clone(),
                            segment,
                            is_uploaded,
                            is_active,
                        });
                    }
                }
            });
            tokio::task::consume_budget().await;
        }
        candidates
    }
}
