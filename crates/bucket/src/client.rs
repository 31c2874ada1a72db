//! Gives each request to a bucket a timeout, and counts it.

use std::fmt::Display;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::StreamExt;
use millrace_metrics::catalog::object_storage::{BYTES, ERRORS, REQUESTS};
use millrace_metrics::{Counter, Page};
use millrace_runtime::Runtime;

use crate::{Bucket, BucketError, BucketResult, Condition, Object, Version};

/// A request may take this long, and a second more for each [`MIN_BYTES_PER_SECOND`] that it sends.
const TIMEOUT: Duration = Duration::from_secs(20);
const MIN_BYTES_PER_SECOND: u64 = 256 << 10;
/// Stores list and delete this many keys with one request.
const KEYS_PER_REQUEST: usize = 1000;

#[derive(Clone, Debug)]
pub struct BucketClient {
    runtime: Arc<dyn Runtime>,
    bucket: Arc<dyn Bucket>,
    metrics: Arc<BucketMetrics>,
}

/// Counts the requests of one process.
#[derive(Debug, Default)]
pub struct BucketMetrics {
    gets: RequestCounts,
    puts: RequestCounts,
    deletes: RequestCounts,
    lists: RequestCounts,
    downloaded_bytes: Counter,
    uploaded_bytes: Counter,
}

#[derive(Debug, Default)]
struct RequestCounts {
    requests: Counter,
    errors: Counter,
}

impl BucketClient {
    pub fn new(
        runtime: Arc<dyn Runtime>,
        bucket: Arc<dyn Bucket>,
        metrics: Arc<BucketMetrics>,
    ) -> BucketClient {
        BucketClient { runtime, bucket, metrics }
    }

    /// Reads a whole object. Returns `None` if it does not exist.
    pub async fn get(&self, key: &str) -> BucketResult<Option<Object>> {
        match self.download(key, None).await {
            Err(BucketError::NotFound) => Ok(None),
            object => object.map(Some),
        }
    }

    /// Returns fewer bytes than `range` has if the object ends before it does.
    pub async fn get_range(&self, key: &str, range: Range<u64>) -> BucketResult<Bytes> {
        Ok(self.download(key, Some(range)).await?.bytes)
    }

    pub async fn put(
        &self,
        key: &str,
        parts: Vec<Bytes>,
        condition: Condition,
    ) -> BucketResult<Version> {
        let size_bytes = parts.iter().map(|part| part.len() as u64).sum();
        let request = self.bucket.put(key, parts, condition);
        let version = self.send(&self.metrics.puts, size_bytes, request).await?;
        self.metrics.uploaded_bytes.add(size_bytes);
        Ok(version)
    }

    pub async fn delete(&self, keys: &[String]) -> BucketResult<()> {
        for keys in keys.chunks(KEYS_PER_REQUEST) {
            self.send(&self.metrics.deletes, 0, self.bucket.delete(keys.to_vec())).await?;
        }
        Ok(())
    }

    /// Returns up to `max_keys` of the keys below `directory` for which `is_wanted` holds.
    pub async fn list(
        &self,
        directory: &str,
        max_keys: usize,
        is_wanted: impl Fn(&str) -> bool,
    ) -> BucketResult<Vec<String>> {
        let mut pages = self.bucket.list(directory).chunks(KEYS_PER_REQUEST);
        let mut wanted = Vec::new();
        loop {
            let next_page = async { pages.next().await.into_iter().flatten().collect() };
            let keys: Vec<String> = self.send(&self.metrics.lists, 0, next_page).await?;
            let is_last = keys.len() < KEYS_PER_REQUEST;
            wanted.extend(keys.into_iter().filter(|key| is_wanted(key)));
            if is_last || wanted.len() >= max_keys {
                wanted.truncate(max_keys);
                return Ok(wanted);
            }
        }
    }

    pub async fn list_directories(&self, directory: &str) -> BucketResult<Vec<String>> {
        self.send(&self.metrics.lists, 0, self.bucket.list_directories(directory)).await
    }

    async fn download(&self, key: &str, range: Option<Range<u64>>) -> BucketResult<Object> {
        let size_bytes = range.as_ref().map_or(0, |range| range.end - range.start);
        let object = self.send(&self.metrics.gets, size_bytes, self.bucket.get(key, range)).await?;
        self.metrics.downloaded_bytes.add(object.bytes.len() as u64);
        Ok(object)
    }

    async fn send<T>(
        &self,
        counts: &RequestCounts,
        size_bytes: u64,
        request: impl Future<Output = BucketResult<T>>,
    ) -> BucketResult<T> {
        counts.requests.add(1);
        let limit = TIMEOUT + Duration::from_secs(size_bytes / MIN_BYTES_PER_SECOND);
        let timed_out = |_| Err(BucketError::Unavailable("the request timed out".to_owned()));
        let result = self.runtime.timeout(limit, request).await.unwrap_or_else(timed_out);
        if !matches!(result, Ok(_) | Err(BucketError::NotFound | BucketError::ConditionFailed)) {
            counts.errors.add(1);
        }
        result
    }
}

impl BucketMetrics {
    /// Adds nothing for a process that has sent no request. `client` names the process.
    pub fn report(&self, client: &dyn Display, page: &mut Page) {
        let operations = [
            ("get", &self.gets),
            ("put", &self.puts),
            ("delete", &self.deletes),
            ("list", &self.lists),
        ];
        if operations.iter().all(|(_, counts)| counts.requests.get() == 0) {
            return;
        }
        for (operation, counts) in operations {
            page.counter(REQUESTS, [client, &operation], counts.requests.get() as f64);
            page.counter(ERRORS, [client, &operation], counts.errors.get() as f64);
        }
        page.counter(BYTES, [client, &"downloaded"], self.downloaded_bytes.get() as f64);
        page.counter(BYTES, [client, &"uploaded"], self.uploaded_bytes.get() as f64);
    }
}
