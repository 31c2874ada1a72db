//! Issues producer ids.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use millrace_kafka_wire::batch::MIRRORED_PRODUCER_BIT;

use crate::metadata_cache::MetadataCache;

/// An id is the broker epoch followed by a counter. A broker epoch is unique across the cluster and its
/// history, so ids need no coordination.
#[derive(Debug)]
pub struct ProducerIds {
    metadata: Arc<MetadataCache>,
    issued: AtomicU64,
}

impl ProducerIds {
    pub(crate) fn new(metadata: Arc<MetadataCache>) -> ProducerIds {
        ProducerIds { metadata, issued: AtomicU64::new(0) }
    }

    /// Returns `None` while the broker is not registered, or if this process has used up its ids.
    pub fn issue(&self) -> Option<i64> {
        let epoch = i32::try_from(self.metadata.identity()?.epoch).ok()?;
        let count = u32::try_from(self.issued.fetch_add(1, Relaxed)).ok()?;
        Some(i64::from(epoch) << 32 | i64::from(count)).filter(|id| id & MIRRORED_PRODUCER_BIT == 0)
    }
}
