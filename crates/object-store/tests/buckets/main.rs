//! Tests each kind of bucket against one conformance suite, and then for what is particular to it.

#![allow(clippy::unwrap_used, reason = "the helpers of tests may panic too")]

mod conformance;
mod directory;
mod responses;
mod s3;
mod seaweedfs;

use std::sync::Arc;

use millrace_bucket::{Bucket, BucketConnector, MemoryBucket};
use millrace_metadata::object_storage::{BucketLocation, credentials_file};
use millrace_object_store::ObjectStoreConnector;
use serde_json::Value;
use tempfile::TempDir;

/// A bucket with a credentials file, so that the test's environment has no effect on it.
struct Client {
    bucket: Arc<dyn Bucket>,
    url: String,
    credentials_dir: TempDir,
}

impl Client {
    fn new(url: &str, endpoint: &str, credentials: &Value) -> Client {
        let credentials_dir = tempfile::tempdir().unwrap();
        let location =
            BucketLocation { url: url.into(), endpoint: endpoint.into(), ..Default::default() };
        let bucket =
            ObjectStoreConnector::new(Some(credentials_dir.path().into())).connect(&location);
        let client = Client { bucket, url: url.into(), credentials_dir };
        client.set_credentials(credentials);
        client
    }

    fn set_credentials(&self, credentials: &Value) {
        let path = self.credentials_dir.path().join(credentials_file(&self.url));
        std::fs::write(path, credentials.to_string()).unwrap();
    }
}

#[tokio::test]
async fn the_memory_bucket_conforms() {
    conformance::check(&MemoryBucket::default()).await;
}
