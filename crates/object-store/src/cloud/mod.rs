//! A bucket in S3, GCS or Azure Blob Storage, through the `object_store` crate.

mod errors;
mod http;
mod settings;
mod store;

use std::fmt;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use futures::future::BoxFuture;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt, TryFutureExt};
use millrace_bucket::{Bucket, BucketError, BucketResult, Condition, Object, Version};
use millrace_metadata::object_storage::BucketLocation;
use object_store::{GetOptions, GetRange, PutMode, PutPayload, UpdateVersion};
use parking_lot::Mutex;

use self::errors::{translate, translate_delete, translate_list};
use self::settings::{Settings, Variables, read_credentials_file};
use self::store::Store;
use crate::unblock;

pub(crate) struct CloudBucket(Arc<StoreLoader>);

/// Builds the store when it is first needed, and again whenever the credentials file changes.
struct StoreLoader {
    location: BucketLocation,
    credentials_file: Option<PathBuf>,
    loaded: Mutex<Option<LoadedStore>>,
}

struct LoadedStore {
    file_contents: Option<Vec<u8>>,
    store: Arc<Store>,
}

impl StoreLoader {
    /// Compares the file's contents, which cost far less to read than a request does. Modification
    /// times prove nothing, because Kubernetes updates a Secret's files by swapping a symlink.
    fn current(&self, environment: fn() -> Variables) -> BucketResult<Arc<Store>> {
        // The file is read under the lock. Otherwise a slow reader could bring back the previous keys.
        let mut loaded = self.loaded.lock();
        let file_contents = match &self.credentials_file {
            Some(path) => read_credentials_file(path)?,
            None => None,
        };
        if let Some(loaded) = &*loaded
            && loaded.file_contents == file_contents
        {
            return Ok(loaded.store.clone());
        }
        let settings = Settings::resolve(&self.location, file_contents.as_deref(), environment())?;
        let store = Arc::new(Store::build(&settings)?);
        if loaded.replace(LoadedStore { file_contents, store: store.clone() }).is_some() {
            tracing::info!(url = self.location.url, "loaded new credentials for the bucket");
        }
        Ok(store)
    }
}

fn process_environment() -> Variables {
    std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
        .collect()
}

impl CloudBucket {
    pub(crate) fn new(location: BucketLocation, credentials_file: Option<PathBuf>) -> CloudBucket {
        CloudBucket(Arc::new(StoreLoader { location, credentials_file, loaded: Mutex::new(None) }))
    }

    async fn store(&self) -> BucketResult<Arc<Store>> {
        let loader = self.0.clone();
        unblock(move || loader.current(process_environment)).await
    }
}

impl Bucket for CloudBucket {
    fn get<'a>(
        &'a self,
        key: &'a str,
        range: Option<Range<u64>>,
    ) -> BoxFuture<'a, BucketResult<Object>> {
        Box::pin(async move {
            let store = self.store().await?;
            let options = GetOptions { range: range.map(GetRange::Bounded), ..Default::default() };
            let response =
                store.client.get_opts(&store.path(key)?, options).await.map_err(translate)?;
            let meta = &response.meta;
            let version = store.version(meta.e_tag.clone(), meta.version.clone());
            Ok(Object { bytes: response.bytes().await.map_err(translate)?, version })
        })
    }

    fn put<'a>(
        &'a self,
        key: &'a str,
        parts: Vec<Bytes>,
        condition: Condition,
    ) -> BoxFuture<'a, BucketResult<Version>> {
        Box::pin(async move {
            let store = self.store().await?;
            let mut upload = Box::pin(upload(store, key.to_owned(), parts, condition));
            // The first poll of an upload to S3 computes the SHA-256 that the store verifies. For a
            // segment that takes many milliseconds, for which no other task should have to wait.
            let first_poll = move || Ok((upload.as_mut().now_or_never(), upload));
            match unblock(first_poll).await? {
                (Some(result), _) => result,
                (None, upload) => upload.await,
            }
        })
    }

    fn delete(&self, keys: Vec<String>) -> BoxFuture<'_, BucketResult<()>> {
        Box::pin(async move {
            let store = self.store().await?;
            let paths = keys.iter().map(|key| store.path(key)).collect::<BucketResult<Vec<_>>>()?;
            let mut results = store.client.delete_stream(stream::iter(paths).map(Ok).boxed());
            let mut has_deleted = false;
            while let Some(result) = results.next().await {
                match result.map_err(translate_delete) {
                    Ok(_) => has_deleted = true,
                    Err(BucketError::NotFound) => {}
                    Err(error) => return Err(error),
                }
            }
            // A bulk delete in GCS or Azure does not tell a missing bucket from missing objects.
            if !has_deleted && let Some(key) = keys.first() {
                match self.get(key, Some(0..1)).await {
                    Ok(_) | Err(BucketError::NotFound) => {}
                    Err(error) => return Err(error),
                }
            }
            Ok(())
        })
    }

    fn list<'a>(&'a self, directory: &'a str) -> BoxStream<'a, BucketResult<String>> {
        let keys = async move {
            let store = self.store().await?;
            let objects = store.client.list(Some(&store.path(directory)?));
            Ok(objects.map(move |object| store.key(&object.map_err(translate_list)?.location)))
        };
        keys.try_flatten_stream().boxed()
    }

    fn list_directories<'a>(
        &'a self,
        directory: &'a str,
    ) -> BoxFuture<'a, BucketResult<Vec<String>>> {
        Box::pin(async move {
            let store = self.store().await?;
            let path = store.path(directory)?;
            let listing =
                store.client.list_with_delimiter(Some(&path)).await.map_err(translate_list)?;
            let names = listing.common_prefixes.iter().filter_map(|prefix| prefix.filename());
            Ok(names.map(str::to_owned).collect())
        })
    }
}

async fn upload(
    store: Arc<Store>,
    key: String,
    parts: Vec<Bytes>,
    condition: Condition,
) -> BucketResult<Version> {
    let mode = match condition {
        Condition::None => PutMode::Overwrite,
        Condition::Absent => PutMode::Create,
        Condition::Unchanged(Version { e_tag, version }) => {
            PutMode::Update(UpdateVersion { e_tag, version })
        }
    };
    let payload = PutPayload::from_iter(parts.into_iter().filter(|part| !part.is_empty()));
    match store.client.put_opts(&store.path(&key)?, payload, mode.into()).await.map_err(translate) {
        Ok(stored) => Ok(store.version(stored.e_tag, stored.version)),
        // S3 responds in this way to a replacement of an object that does not exist.
        Err(BucketError::NotFound) => Err(BucketError::ConditionFailed),
        Err(error) => Err(error),
    }
}

/// The library's own `Debug` output has credentials in it.
impl fmt::Debug for CloudBucket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CloudBucket").field(&self.0.location.url).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_credentials_file_may_appear_later_and_the_store_lasts_until_it_changes() {
        let directory = tempfile::tempdir().unwrap();
        let file = directory.path().join("credentials.json");
        let location = BucketLocation {
            url: "s3://bucket".into(),
            endpoint: "http://127.0.0.1:1".into(),
            ..Default::default()
        };
        let bucket = CloudBucket::new(location, Some(file.clone()));
        let current = || bucket.0.current(Variables::new);
        assert!(matches!(current(), Err(BucketError::AccessDenied(_))));

        std::fs::write(&file, r#"{"AWS_ACCESS_KEY_ID":"a","AWS_SECRET_ACCESS_KEY":"b"}"#).unwrap();
        let first = current().unwrap();
        assert!(Arc::ptr_eq(&first, &current().unwrap()));

        std::fs::write(&file, r#"{"AWS_ACCESS_KEY_ID":"a","AWS_SECRET_ACCESS_KEY":"c"}"#).unwrap();
        assert!(!Arc::ptr_eq(&first, &current().unwrap()));

        std::fs::remove_file(&file).unwrap();
        assert!(matches!(current(), Err(BucketError::AccessDenied(_))));
    }
}
