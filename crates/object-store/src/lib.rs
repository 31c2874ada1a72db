//! The [`Bucket`] trait on S3, GCS, Azure Blob Storage and a local directory.

mod cloud;
mod directory;

use std::path::PathBuf;
use std::sync::Arc;

// The dependency only selects a version. The workspace's manifest says why.
use idna_adapter as _;
use millrace_bucket::{Bucket, BucketConnector, BucketError, BucketResult};
use millrace_metadata::object_storage::{BucketLocation, credentials_file};

use crate::cloud::CloudBucket;
use crate::directory::DirectoryBucket;

/// Opens buckets whose futures run on tokio. Buckets share no connections, so each may be used on a
/// runtime of its own.
#[derive(Clone, Debug)]
pub struct ObjectStoreConnector {
    credentials_dir: Option<PathBuf>,
}

impl ObjectStoreConnector {
    /// A bucket's credentials come from its [`credentials_file`] in `credentials_dir`. While there is
    /// no such file, they come from the process's environment.
    pub fn new(credentials_dir: Option<PathBuf>) -> ObjectStoreConnector {
        ObjectStoreConnector { credentials_dir }
    }
}

impl BucketConnector for ObjectStoreConnector {
    fn connect(&self, location: &BucketLocation) -> Arc<dyn Bucket> {
        if let Some(root) = location.url.strip_prefix("file://") {
            return Arc::new(DirectoryBucket::new(root.into()));
        }
        let file =
            self.credentials_dir.as_ref().map(|dir| dir.join(credentials_file(&location.url)));
        Arc::new(CloudBucket::new(location.clone(), file))
    }
}

/// Runs `work` on one of tokio's threads for blocking calls.
async fn unblock<T: Send + 'static>(
    work: impl FnOnce() -> BucketResult<T> + Send + 'static,
) -> BucketResult<T> {
    match tokio::task::spawn_blocking(work).await.map_err(|error| error.try_into_panic()) {
        Ok(result) => result,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        Err(Err(_)) => Err(BucketError::Unavailable("the process is shutting down".to_owned())),
    }
}

/// Rejects a key that could leave the bucket's prefix, or name one of a directory's own files.
fn check_key(key: &str) -> BucketResult<()> {
    if key.starts_with('.') || key.split('/').any(|part| matches!(part, "" | "." | "..")) {
        return Err(invalid_key(key));
    }
    Ok(())
}

fn invalid_key(key: &str) -> BucketError {
    BucketError::Misconfigured(format!("{key:?} is not a valid key"))
}
