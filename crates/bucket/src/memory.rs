//! A bucket in memory, for tests and the simulator.

use std::collections::{BTreeMap, BTreeSet};
use std::future::ready;
use std::ops::Range;

use bytes::Bytes;
use futures::future::BoxFuture;
use futures::stream::{self, BoxStream};
use parking_lot::Mutex;

use crate::{Bucket, BucketError, BucketResult, Condition, Object, Version};

/// Each request takes effect when its method is called, even if its future is never polled.
#[derive(Debug, Default)]
pub struct MemoryBucket(Mutex<Contents>);

#[derive(Debug, Default)]
struct Contents {
    objects: BTreeMap<String, Object>,
    last_version: u64,
}

impl MemoryBucket {
    /// Returns every object, in the order of the keys.
    pub fn objects(&self) -> BTreeMap<String, Object> {
        self.0.lock().objects.clone()
    }

    fn read(&self, key: &str, range: Option<Range<u64>>) -> BucketResult<Object> {
        let object = self.0.lock().objects.get(key).cloned().ok_or(BucketError::NotFound)?;
        let Some(range) = range else { return Ok(object) };
        let range = range.start as usize..object.bytes.len().min(range.end as usize);
        if range.is_empty() {
            return Err(BucketError::NotFound);
        }
        Ok(Object { bytes: object.bytes.slice(range), ..object })
    }

    fn write(&self, key: &str, bytes: Bytes, condition: Condition) -> BucketResult<Version> {
        let mut contents = self.0.lock();
        let current = contents.objects.get(key).map(|object| object.version.clone());
        if condition != Condition::None && condition != Condition::replacing(current) {
            return Err(BucketError::ConditionFailed);
        }
        contents.last_version += 1;
        let version = Version { e_tag: Some(contents.last_version.to_string()), version: None };
        contents.objects.insert(key.to_owned(), Object { bytes, version: version.clone() });
        Ok(version)
    }

    fn keys_below(&self, directory: &str) -> Vec<String> {
        let (contents, prefix) = (self.0.lock(), format!("{directory}/"));
        let keys = contents.objects.range(prefix.clone()..).map(|(key, _)| key);
        keys.take_while(|key| key.starts_with(&prefix)).cloned().collect()
    }
}

impl Bucket for MemoryBucket {
    fn get(&self, key: &str, range: Option<Range<u64>>) -> BoxFuture<'_, BucketResult<Object>> {
        Box::pin(ready(self.read(key, range)))
    }

    fn put(
        &self,
        key: &str,
        parts: Vec<Bytes>,
        condition: Condition,
    ) -> BoxFuture<'_, BucketResult<Version>> {
        Box::pin(ready(self.write(key, parts.concat().into(), condition)))
    }

    fn delete(&self, keys: Vec<String>) -> BoxFuture<'_, BucketResult<()>> {
        let mut contents = self.0.lock();
        keys.iter().for_each(|key| _ = contents.objects.remove(key));
        Box::pin(ready(Ok(())))
    }

    fn list(&self, directory: &str) -> BoxStream<'_, BucketResult<String>> {
        Box::pin(stream::iter(self.keys_below(directory).into_iter().map(Ok)))
    }

    fn list_directories(&self, directory: &str) -> BoxFuture<'_, BucketResult<Vec<String>>> {
        let keys = self.keys_below(directory);
        let names =
            keys.iter().filter_map(|key| Some(key[directory.len() + 1..].split_once('/')?.0));
        let names = BTreeSet::from_iter(names.map(str::to_owned));
        Box::pin(ready(Ok(names.into_iter().collect())))
    }
}
