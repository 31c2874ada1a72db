//! What a job on the bucket knows of the cluster, and how it reads and writes single objects.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use millrace_backup::envelope::FormatError;
use millrace_backup::proto::CatalogReference;
use millrace_backup::{Catalog, TailLimits, keys};
use millrace_bucket::{BucketClient, BucketError, Condition};
use millrace_coordinator_core::{BucketEvent, CommittedCatalog};
use millrace_ids::{Moment, Timestamp};
use millrace_metadata::ClusterState;
use millrace_metadata::object_storage::{ObjectStorageProblem, ProblemReason};
use millrace_runtime::Runtime;
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};

use crate::broker_client::BrokerDialer;

/// The coordinator reads its store every two seconds.
const TERM_CHECK_TIMEOUT: Duration = Duration::from_secs(5);
const CLOCK_CHECK_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) type Outcome<T> = Result<T, ObjectStorageProblem>;

#[derive(Clone, Copy, Debug)]
pub struct BackupLimits {
    pub tail: TailLimits,
    /// An object that no backup needs is deleted by the second sweep that finds it.
    pub sweep_interval: Duration,
}

impl BackupLimits {
    pub const DEFAULT: BackupLimits =
        BackupLimits { tail: TailLimits::DEFAULT, sweep_interval: Duration::from_mins(5) };
}

#[derive(Clone, Debug, Default)]
pub(crate) struct ClusterView {
    /// The stored state. No broker has a later one from this coordinator.
    pub(crate) state: Arc<ClusterState>,
    /// At this time the coordinator still held its term. `state` has all that it had decided by then.
    pub(crate) confirmed_at: Moment,
    /// This converts the monotonic clock to the earliest that the cluster's time can be. It is `None`
    /// until the brokers' clocks have confirmed a time.
    pub(crate) clock_offset_ms: Option<i64>,
}

pub(super) struct JobContext {
    pub(super) runtime: Arc<dyn Runtime>,
    pub(super) client: BucketClient,
    pub(super) dialer: BrokerDialer,
    pub(super) view: watch::Receiver<ClusterView>,
    pub(super) events: mpsc::Sender<BucketEvent>,
    pub(super) confirmation: String,
    pub(super) limits: BackupLimits,
    /// When the job began or last committed a round.
    pub(super) last_success: Mutex<Moment>,
}

impl JobContext {
    pub(super) fn state(&self) -> Arc<ClusterState> {
        self.view.borrow().state.clone()
    }

    /// Returns the earliest that the cluster's time can be, so a clock that is ahead makes no backup
    /// seem newer than it is.
    pub(super) fn cluster_time(&self) -> Timestamp {
        match self.view.borrow().clock_offset_ms {
            Some(offset_ms) => Timestamp(offset_ms + self.runtime.now().0.as_millis() as i64),
            None => self.runtime.local_time(),
        }
    }

    /// Gives the brokers' clocks a moment to outvote that of a coordinator which has just become active.
    pub(super) async fn wait_for_cluster_time(&self) {
        let mut view = self.view.clone();
        let confirmed =
            async move { _ = view.wait_for(|view| view.clock_offset_ms.is_some()).await };
        _ = self.runtime.timeout(CLOCK_CHECK_TIMEOUT, confirmed).await;
    }

    /// Waits until the store has shown that the term held after `time`, and returns whether it has.
    pub(super) async fn confirm_term_after(&self, time: Moment) -> bool {
        let mut view = self.view.clone();
        let confirmed = async move { view.wait_for(|view| view.confirmed_at > time).await.is_ok() };
        self.runtime.timeout(TERM_CHECK_TIMEOUT, confirmed).await.unwrap_or(false)
    }

    pub(super) async fn send(&self, event: BucketEvent) {
        _ = self.events.send(event).await;
    }

    /// Stores an object whose key has a random part.
    pub(super) async fn write(&self, key: &str, bytes: Bytes) -> Outcome<()> {
        let written = self.client.put(key, vec![bytes], Condition::None).await;
        written.map(|_| ()).map_err(cannot("store a backup"))
    }

    /// Reads an object that must exist.
    pub(super) async fn read(&self, key: &str) -> Outcome<Bytes> {
        let object =
            self.client.get(key).await.and_then(|object| object.ok_or(BucketError::NotFound));
        Ok(object.map_err(cannot(&format!("read {key}")))?.bytes)
    }

    pub(super) async fn read_catalog(
        &self,
        reference: CatalogReference,
    ) -> Outcome<CommittedCatalog> {
        let Some(id) = reference.id else {
            return Ok(CommittedCatalog { reference, ..CommittedCatalog::default() });
        };
        let key = keys::catalog(reference.generation, id);
        let catalog = Catalog::decode(&self.read(&key).await?).map_err(unreadable(&key))?;
        Ok(CommittedCatalog { reference, catalog: Arc::new(catalog) })
    }
}

/// Describes a failed request. `action` completes "cannot".
pub(super) fn cannot(action: &str) -> impl Fn(BucketError) -> ObjectStorageProblem {
    move |error| error.to_problem(action)
}

pub(super) fn unreadable(key: &str) -> impl Fn(FormatError) -> ObjectStorageProblem {
    move |error| {
        let reason = match error {
            FormatError::Corrupt => ProblemReason::ObjectDamaged,
            FormatError::NewerVersion(_) => ProblemReason::BucketMisconfigured,
        };
        ObjectStorageProblem::new(reason, format!("cannot read {key}: {error}"))
    }
}
