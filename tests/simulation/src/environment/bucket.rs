//! Object storage: a [`MemoryBucket`] on a machine of its own, which takes time and can fail.

use std::collections::BTreeMap;
use std::future::pending;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::future::BoxFuture;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt, TryFutureExt};
use millrace_bucket::{
    Bucket, BucketConnector, BucketError, BucketResult, Condition, MemoryBucket, Object, Version,
};
use millrace_ids::Moment;
use millrace_metadata::object_storage::BucketLocation;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::executor::{Thread, current, now, sleep};
use super::network::travel;
use super::socket::Machine;
use crate::random;

pub(crate) const BUCKET_MACHINE: Machine = Machine(99);

#[derive(Debug, Default)]
pub(crate) struct BucketServer {
    objects: MemoryBucket,
    failures: Mutex<Vec<ActiveFailure>>,
    /// The first key that each machine has tried to write or delete.
    pub(crate) writers: Mutex<BTreeMap<Machine, String>>,
    /// Every manifest that was stored, the oldest first.
    pub(crate) manifests: Mutex<Vec<(String, Bytes)>>,
    pub(crate) requests: Mutex<BTreeMap<Operation, u64>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Operation {
    Get,
    GetRange,
    Put,
    Delete,
    List,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BucketFailure {
    /// Every request fails at once.
    Outage,
    AccessDenied,
    /// Half of the requests fail, and the others are slow.
    Throttling,
    /// Half of the requests take effect, and then fail.
    LostResponses,
    /// Half of the requests fail, and take effect up to [`MAX_LATENESS_MS`] later.
    LateWrites,
}

const MAX_LATENESS_MS: u64 = 8000;

#[derive(Debug)]
struct ActiveFailure {
    failure: BucketFailure,
    /// `None` stands for all machines.
    victim: Option<Machine>,
    until: Moment,
}

impl BucketServer {
    pub(crate) fn fail_until(
        &self,
        failure: BucketFailure,
        victim: Option<Machine>,
        until: Moment,
    ) {
        self.failures.lock().push(ActiveFailure { failure, victim, until });
    }

    pub(crate) fn end_failures(&self) {
        self.failures.lock().clear();
    }

    /// The faults and the checks use this method, and the next three, which take no time and never fail.
    pub(crate) fn keys(&self) -> Vec<String> {
        self.objects.objects().into_keys().collect()
    }

    pub(crate) fn read(&self, key: &str) -> Option<Bytes> {
        Some(immediate(self.objects.get(key, None)).ok()?.bytes)
    }

    pub(crate) fn overwrite(&self, key: &str, bytes: Bytes) {
        let stored = immediate(self.objects.put(key, vec![bytes], Condition::None));
        stored.expect("the write has no condition");
    }

    pub(crate) fn remove(&self, key: String) {
        immediate(self.objects.delete(vec![key])).expect("a deletion never fails");
    }

    /// Chooses what goes wrong with one request.
    fn draw_failure(&self, client: Machine) -> Option<BucketFailure> {
        let mut failures = self.failures.lock();
        failures.retain(|active| now() < active.until);
        let applies = |active: &&ActiveFailure| {
            let is_certain = matches!(
                active.failure,
                BucketFailure::Outage | BucketFailure::AccessDenied | BucketFailure::Throttling
            );
            active.victim.is_none_or(|victim| victim == client)
                && (is_certain || random::percent(50))
        };
        failures.iter().find(applies).map(|active| active.failure)
    }

    async fn serve<T>(
        self: Arc<Self>,
        client: Machine,
        request: impl FnOnce(&BucketServer) -> BucketResult<T> + 'static,
    ) -> BucketResult<T> {
        let unavailable = |cause: &str| Err(BucketError::Unavailable(cause.into()));
        sleep(service_time()).await;
        match self.draw_failure(client) {
            None => request(&self),
            Some(BucketFailure::Outage) => unavailable("the store is down"),
            Some(BucketFailure::AccessDenied) => {
                Err(BucketError::AccessDenied("the key has expired".into()))
            }
            Some(BucketFailure::Throttling) if random::percent(50) => unavailable("slow down"),
            Some(BucketFailure::Throttling) => {
                sleep(random::millis(50..2000)).await;
                request(&self)
            }
            Some(BucketFailure::LostResponses) => {
                _ = request(&self);
                unavailable("the connection was reset")
            }
            Some(BucketFailure::LateWrites) => {
                current().spawn(async move {
                    let max_ms = random::pick(&[50, 1000, MAX_LATENESS_MS]);
                    sleep(random::millis(0..max_ms)).await;
                    _ = request(&self);
                });
                unavailable("the gateway timed out")
            }
        }
    }
}

fn service_time() -> Duration {
    let max_ms = if random::percent(2) { 300 } else { 15 };
    random::millis(1..max_ms)
}

fn immediate<T>(request: BoxFuture<'_, T>) -> T {
    request.now_or_never().expect("a bucket in memory responds at once")
}

/// One process's access to the bucket.
#[derive(Clone, Debug)]
pub(crate) struct BucketAccess {
    pub(crate) machine: Machine,
    pub(crate) server: Arc<BucketServer>,
}

impl BucketAccess {
    /// The request can take effect after its caller has given up, or has ended.
    async fn call<T: Send + 'static>(
        &self,
        operation: Operation,
        key: &str,
        request: impl FnOnce(&BucketServer) -> BucketResult<T> + Send + 'static,
    ) -> BucketResult<T> {
        if !current().is_alive() {
            return pending().await;
        }
        let (client, server) = (self.machine, self.server.clone());
        *server.requests.lock().entry(operation).or_default() += 1;
        if matches!(operation, Operation::Put | Operation::Delete) {
            server.writers.lock().entry(client).or_insert_with(|| key.to_owned());
        }
        let (sender, response) = oneshot::channel();
        Thread::ROOT.spawn(async move {
            travel((client, BUCKET_MACHINE)).await;
            let result = server.serve(client, request).await;
            travel((BUCKET_MACHINE, client)).await;
            _ = sender.send(result);
        });
        let result = response.await.expect("the bucket outlives every process");
        tracing::trace!(?operation, key, error = ?result.as_ref().err(), "the bucket responds");
        result
    }
}

impl BucketConnector for BucketAccess {
    fn connect(&self, _location: &BucketLocation) -> Arc<dyn Bucket> {
        Arc::new(self.clone())
    }
}

impl Bucket for BucketAccess {
    fn get<'a>(
        &'a self,
        key: &'a str,
        range: Option<Range<u64>>,
    ) -> BoxFuture<'a, BucketResult<Object>> {
        let operation = if range.is_some() { Operation::GetRange } else { Operation::Get };
        let owned_key = key.to_owned();
        let get = move |server: &BucketServer| immediate(server.objects.get(&owned_key, range));
        self.call(operation, key, get).boxed()
    }

    fn put<'a>(
        &'a self,
        key: &'a str,
        parts: Vec<Bytes>,
        condition: Condition,
    ) -> BoxFuture<'a, BucketResult<Version>> {
        let (owned_key, machine) = (key.to_owned(), self.machine.0);
        let put = move |server: &BucketServer| {
            let version = immediate(server.objects.put(&owned_key, parts, condition))?;
            tracing::debug!(machine, key = owned_key, "the bucket stores an object");
            if owned_key.contains("/manifest-") {
                let bytes = server.read(&owned_key).expect("the manifest was just stored");
                server.manifests.lock().push((owned_key, bytes));
            }
            Ok(version)
        };
        self.call(Operation::Put, key, put).boxed()
    }

    fn delete(&self, keys: Vec<String>) -> BoxFuture<'_, BucketResult<()>> {
        let (first_key, machine) = (keys.first().cloned().unwrap_or_default(), self.machine.0);
        let delete = move |server: &BucketServer| {
            tracing::debug!(machine, ?keys, "the bucket deletes objects");
            immediate(server.objects.delete(keys))
        };
        async move { self.call(Operation::Delete, &first_key, delete).await }.boxed()
    }

    fn list<'a>(&'a self, directory: &'a str) -> BoxStream<'a, BucketResult<String>> {
        let owned_directory = directory.to_owned();
        let list = move |server: &BucketServer| {
            let keys: Vec<_> = immediate(server.objects.list(&owned_directory).collect().boxed());
            let order = random::distinct(keys.len(), keys.len());
            Ok(Vec::from_iter(order.into_iter().map(|index| keys[index].clone())))
        };
        self.call(Operation::List, directory, list)
            .map_ok(stream::iter)
            .try_flatten_stream()
            .boxed()
    }

    fn list_directories<'a>(
        &'a self,
        directory: &'a str,
    ) -> BoxFuture<'a, BucketResult<Vec<String>>> {
        let owned_directory = directory.to_owned();
        let list = move |server: &BucketServer| {
            immediate(server.objects.list_directories(&owned_directory))
        };
        self.call(Operation::List, directory, list).boxed()
    }
}
