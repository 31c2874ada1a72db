//! Reaches the bucket that the metadata image names, and reads its objects.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use millrace_backup::envelope::FormatError;
use millrace_bucket::{BucketClient, BucketConnector, BucketError, BucketMetrics};
use millrace_ids::PartitionId;
use millrace_metadata::object_storage::BucketLocation;
use millrace_runtime::Runtime;
use millrace_tier::{Entry, Manifest, decode_page, manifest_key};
use parking_lot::Mutex;

use super::error::TierError;
use crate::metadata_cache::MetadataCache;
use crate::tier_status::{Activity, TierStatus};

#[derive(Debug)]
pub(crate) struct BucketAccess {
    pub(super) runtime: Arc<dyn Runtime>,
    pub(super) metadata: Arc<MetadataCache>,
    pub(crate) status: Arc<TierStatus>,
    pub(crate) metrics: Arc<BucketMetrics>,
    connector: Arc<dyn BucketConnector>,
    connected: Mutex<Option<(BucketLocation, BucketClient)>>,
}

impl BucketAccess {
    pub(crate) fn new(
        runtime: Arc<dyn Runtime>,
        metadata: Arc<MetadataCache>,
        connector: Arc<dyn BucketConnector>,
    ) -> BucketAccess {
        let (status, metrics, connected) = Default::default();
        BucketAccess { runtime, metadata, status, metrics, connector, connected }
    }

    pub(super) fn client(&self) -> Result<BucketClient, TierError> {
        let image = self.metadata.image();
        let location = image.bucket().and_then(|bucket| bucket.location.as_ref());
        let location = location.ok_or_else(no_bucket)?;
        let mut connected = self.connected.lock();
        connected.take_if(|(known, _)| known != location);
        let (_, client) = connected.get_or_insert_with(|| {
            let bucket = self.connector.connect(location);
            (
                location.clone(),
                BucketClient::new(self.runtime.clone(), bucket, self.metrics.clone()),
            )
        });
        Ok(client.clone())
    }

    /// Returns a client for writing, unless the bucket or the generation has changed.
    pub(super) fn client_for(&self, url: &str, generation: u64) -> Result<BucketClient, TierError> {
        let client = self.client()?;
        let image = self.metadata.image();
        let bucket = image.bucket().filter(|bucket| bucket.generation == generation);
        bucket.filter(|bucket| bucket.url() == url).map(|_| client).ok_or_else(no_bucket)
    }

    /// Downloads and decodes an object that must exist, or a range of it.
    pub(super) async fn read<T>(
        &self,
        key: &str,
        range: Option<Range<u64>>,
        decode: impl FnOnce(Bytes) -> Result<T, FormatError>,
    ) -> Result<T, TierError> {
        let client = self.client()?;
        let bytes = match range {
            Some(range) => client.get_range(key, range).await,
            None => client
                .get(key)
                .await
                .and_then(|object| Ok(object.ok_or(BucketError::NotFound)?.bytes)),
        };
        let bytes = bytes.map_err(|error| TierError::of_download(key, error))?;
        decode(bytes).map_err(|error| TierError::of_format(key, error))
    }

    /// A missing manifest is returned as one without entries, which has no offset.
    pub(super) async fn read_manifest(
        &self,
        partition: PartitionId,
        generation: u64,
    ) -> Result<Manifest, TierError> {
        let key = manifest_key(partition, generation);
        let Some(object) = self.client()?.get(&key).await? else { return Ok(Manifest::default()) };
        Manifest::decode(&object.bytes).map_err(|error| TierError::of_format(&key, error))
    }

    pub(super) async fn read_page(
        &self,
        partition: PartitionId,
        page: Entry,
    ) -> Result<Vec<Entry>, TierError> {
        self.read(&page.object.key(partition), None, |bytes| decode_page(page, &bytes)).await
    }

    /// Records the outcome of work on a partition in the broker's report. `verb` completes "cannot".
    pub(super) fn record_outcome(
        &self,
        partition: PartitionId,
        activity: Activity,
        verb: &str,
        error: Option<&TierError>,
    ) {
        let Some(error) = error else { return self.status.clear_problem(partition, activity) };
        match error.to_problem(&format!("{verb} {}", self.label(partition))) {
            Some(problem) => {
                self.status.set_problem(partition, activity, problem, self.runtime.now())
            }
            None => tracing::debug!(%partition, %error, "cannot {verb} a partition yet"),
        }
    }

    /// Names a partition in a message for a person.
    pub(super) fn label(&self, partition: PartitionId) -> String {
        match self.metadata.image().topic(partition.topic) {
            Some(topic) => format!("partition {} of {:?}", partition.index, topic.name),
            None => format!("partition {partition}"),
        }
    }
}

fn no_bucket() -> TierError {
    TierError::Interrupted("the cluster's bucket has changed".to_owned())
}
