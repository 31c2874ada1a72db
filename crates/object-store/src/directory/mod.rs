//! A bucket in a directory, which several processes may share.

mod tree;

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use futures::future::BoxFuture;
use futures::stream::{self, BoxStream};
use futures::{TryFutureExt, TryStreamExt};
use millrace_bucket::{Bucket, BucketResult, Condition, Object, Version};

use self::tree::Tree;
use crate::unblock;

/// Moves each request to a thread that may block.
#[derive(Debug)]
pub(crate) struct DirectoryBucket(Arc<Tree>);

impl DirectoryBucket {
    pub(crate) fn new(root: PathBuf) -> DirectoryBucket {
        DirectoryBucket(Arc::new(Tree::new(root)))
    }
}

impl Bucket for DirectoryBucket {
    fn get(&self, key: &str, range: Option<Range<u64>>) -> BoxFuture<'_, BucketResult<Object>> {
        let (tree, key) = (self.0.clone(), key.to_owned());
        Box::pin(unblock(move || tree.get(&key, range)))
    }

    fn put(
        &self,
        key: &str,
        parts: Vec<Bytes>,
        condition: Condition,
    ) -> BoxFuture<'_, BucketResult<Version>> {
        let (tree, key) = (self.0.clone(), key.to_owned());
        Box::pin(unblock(move || tree.put(&key, &parts, &condition)))
    }

    fn delete(&self, keys: Vec<String>) -> BoxFuture<'_, BucketResult<()>> {
        let tree = self.0.clone();
        Box::pin(unblock(move || tree.delete(&keys)))
    }

    /// Reads one directory at a time, so that a listing never holds all keys.
    fn list(&self, directory: &str) -> BoxStream<'_, BucketResult<String>> {
        let read_next = move |mut unread: Vec<String>| async move {
            let Some(directory) = unread.pop() else { return BucketResult::Ok(None) };
            let tree = self.0.clone();
            let children = unblock(move || tree.children(&directory)).await?;
            unread.extend(children.directories);
            Ok(Some((stream::iter(children.objects.into_iter().map(Ok)), unread)))
        };
        Box::pin(stream::try_unfold(vec![directory.to_owned()], read_next).try_flatten())
    }

    fn list_directories(&self, directory: &str) -> BoxFuture<'_, BucketResult<Vec<String>>> {
        let (tree, directory) = (self.0.clone(), directory.to_owned());
        let name_start = directory.len() + 1;
        let keys = unblock(move || tree.directories_with_objects(&directory));
        Box::pin(keys.map_ok(move |keys| keys.iter().map(|key| key[name_start..].into()).collect()))
    }
}
