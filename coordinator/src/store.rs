//! Where the cluster state is kept.

use std::sync::Arc;

use millrace_coordinator_core::StoreWrite;
use millrace_metadata::{ClusterState, Delta};
use tokio::sync::Mutex;

use crate::Error;

/// A store is the only arbiter between coordinators. Every write is conditional: it lands only if
/// the store is as this handle last read or wrote it. No call may hang for ever.
pub trait Store: Send + 'static {
    /// Reads consistently; an empty store holds the default state. It is called every few seconds,
    /// and should be cheap when nothing has changed.
    fn read(&mut self) -> impl Future<Output = Result<Arc<ClusterState>, StoreError>> + Send;

    /// Stores `state`, which `delta` leads to. Without a delta, `state` is of another history and
    /// replaces what is there.
    fn write(
        &mut self,
        delta: Option<Delta>,
        state: Arc<ClusterState>,
    ) -> impl Future<Output = Result<(), StoreError>> + Send;
}

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("another writer has changed the store")]
    Conflict,
    /// Trying again may succeed. A write may have landed, or may yet.
    #[error("{0}")]
    Unavailable(String),
    /// The coordinator must stop.
    #[error("{0}")]
    Broken(String),
}

/// A store whose calls can run as tasks, so that nothing else waits for them.
pub(crate) struct SharedStore<S>(Arc<Mutex<Slot<S>>>);

struct Slot<S> {
    store: S,
    /// The last failure of a read and of a write, so that an outage is logged once.
    complaints: [Option<String>; 2],
}

impl<S: Store> SharedStore<S> {
    pub(crate) fn new(store: S) -> SharedStore<S> {
        SharedStore(Arc::new(Mutex::new(Slot { store, complaints: [None, None] })))
    }

    /// `None` if the store is away.
    pub(crate) fn read(
        &self,
    ) -> impl Future<Output = Result<Option<Arc<ClusterState>>, Error>> + use<S> {
        let slot = self.0.clone();
        async move {
            let slot = &mut *slot.lock().await;
            sift("read", slot.store.read().await, &mut slot.complaints[0])
        }
    }

    /// Whether the write is known to have landed.
    pub(crate) fn write(
        &self,
        write: StoreWrite,
    ) -> impl Future<Output = Result<bool, Error>> + use<S> {
        let slot = self.0.clone();
        async move {
            let slot = &mut *slot.lock().await;
            let written = slot.store.write(write.delta, write.state).await;
            Ok(sift("write", written, &mut slot.complaints[1])?.is_some())
        }
    }
}

fn sift<T>(
    action: &str,
    result: Result<T, StoreError>,
    complaint: &mut Option<String>,
) -> Result<Option<T>, Error> {
    match result {
        Ok(value) => {
            if complaint.take().is_some() {
                tracing::info!("can {action} the store again");
            }
            return Ok(Some(value));
        }
        Err(StoreError::Broken(cause)) => return Err(Error::Store(cause)),
        Err(StoreError::Conflict) => {}
        Err(StoreError::Unavailable(cause)) => {
            if complaint.as_ref() != Some(&cause) {
                tracing::warn!(cause, "cannot {action} the store");
            }
            *complaint = Some(cause);
        }
    }
    Ok(None)
}
