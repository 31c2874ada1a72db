//! Confirms that deleted topics have no files left on this broker, so that the coordinator can forget them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use millrace_ids::MetadataSequence;
use millrace_runtime::Runtime;

use crate::metadata_cache::MetadataCache;
use crate::storage::Volume;

const INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(crate) struct DeletedTopics {
    purged_sequence: AtomicU64,
}

impl DeletedTopics {
    /// The volume has no files of the topics that were deleted up to this point in the metadata.
    pub(super) fn purged_sequence(&self) -> MetadataSequence {
        MetadataSequence(self.purged_sequence.load(SeqCst))
    }

    pub(crate) async fn keep_confirming(
        self: Arc<Self>,
        runtime: Arc<dyn Runtime>,
        metadata: Arc<MetadataCache>,
        volume: Arc<Volume>,
    ) {
        let mut confirmed = Arc::default();
        loop {
            runtime.sleep(INTERVAL).await;
            let image = metadata.image();
            if metadata.identity_in(&image).is_none() {
                continue;
            }
            if !Arc::ptr_eq(&confirmed, image.deleted_topics()) {
                let (volume, searched) = (volume.clone(), image.clone());
                let has_files =
                    runtime.run_blocking(move || volume.has_deleted_topics(&searched)).await;
                if !matches!(has_files, Ok(false)) {
                    continue;
                }
                confirmed = image.deleted_topics().clone();
            }
            self.purged_sequence.store(image.position().sequence.0, SeqCst);
        }
    }
}
