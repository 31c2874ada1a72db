//! The [`Store`] trait, through which a coordinator reads and writes the cluster state.

use std::sync::Arc;

use millrace_coordinator_core::StoreWrite;
use millrace_metadata::{ClusterState, Delta, FormatLevel};
use tokio::sync::Mutex;

use crate::error::Error;

/// The store is the only arbiter between coordinators. Every write is a compare-and-swap: it
/// succeeds only if the store holds what this handle last read or wrote. No call may hang for ever.
pub trait Store: Send + 'static {
    /// Reads the state consistently. An empty store holds the default state.
    ///
    /// The coordinator calls this every few seconds, so it should be cheap when nothing has changed.
    fn read(&mut self) -> impl Future<Output = Result<Arc<ClusterState>, StoreError>> + Send;

    /// Stores `state`, which is the result of applying `delta`. Without a delta, `state` comes from
    /// another history and replaces the stored one.
    fn write(
        &mut self,
        delta: Option<Delta>,
        state: Arc<ClusterState>,
    ) -> impl Future<Output = Result<(), StoreError>> + Send;

    /// Identifies where the cluster runs. The id outlasts restarts, and a copy of the store has
    /// another one. It keeps a clone of the cluster from writing to the original's bucket.
    fn deployment_id(&mut self) -> impl Future<Output = Result<String, StoreError>> + Send;
}

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("another writer has changed the store")]
    Conflict,
    /// A retry may succeed. A write that fails in this way may have taken effect, or may still.
    #[error("{0}")]
    Unavailable(String),
    /// The coordinator must stop.
    #[error("{0}")]
    Broken(String),
}

/// A store whose calls can run as tasks, so that the main loop does not wait for them.
pub(crate) struct SharedStore<S> {
    inner: Arc<Mutex<Inner<S>>>,
    max_format_level: FormatLevel,
}

struct Inner<S> {
    store: S,
    deployment_id: Option<String>,
    /// The errors of the last read and the last write. They are kept so that an outage is logged once.
    last_read_error: Option<String>,
    last_write_error: Option<String>,
}

impl<S> Clone for SharedStore<S> {
    fn clone(&self) -> Self {
        SharedStore { inner: self.inner.clone(), max_format_level: self.max_format_level }
    }
}

impl<S: Store> SharedStore<S> {
    pub(crate) fn new(store: S, max_format_level: FormatLevel) -> SharedStore<S> {
        let inner =
            Inner { store, deployment_id: None, last_read_error: None, last_write_error: None };
        SharedStore { inner: Arc::new(Mutex::new(inner)), max_format_level }
    }

    pub(crate) async fn deployment_id(&self) -> Result<String, StoreError> {
        let inner = &mut *self.inner.lock().await;
        if let Some(id) = &inner.deployment_id {
            return Ok(id.clone());
        }
        Ok(inner.deployment_id.insert(inner.store.deployment_id().await?).clone())
    }

    /// Reads the state. The result is `None` if the store is unavailable.
    pub(crate) fn read(
        &self,
    ) -> impl Future<Output = Result<Option<Arc<ClusterState>>, Error>> + use<S> {
        let inner = self.inner.clone();
        let max_level = self.max_format_level;
        async move {
            let inner = &mut *inner.lock().await;
            let result = inner.store.read().await;
            match log_transient_error("read", result, &mut inner.last_read_error)? {
                Some(state) if state.format_level() > max_level => Err(Error::Store(format!(
                    "the cluster's format level is {}, and this coordinator supports only {max_level}",
                    state.format_level()
                ))),
                state => Ok(state),
            }
        }
    }

    /// Writes the state, and returns whether the write is known to have succeeded.
    pub(crate) fn write(
        &self,
        write: StoreWrite,
    ) -> impl Future<Output = Result<bool, Error>> + use<S> {
        let inner = self.inner.clone();
        async move {
            let inner = &mut *inner.lock().await;
            let result = inner.store.write(write.delta, write.state).await;
            Ok(log_transient_error("write", result, &mut inner.last_write_error)?.is_some())
        }
    }
}

/// Turns an error that the coordinator can survive into `None`, and logs when an outage begins,
/// changes or ends.
fn log_transient_error<T>(
    action: &str,
    result: Result<T, StoreError>,
    last_error: &mut Option<String>,
) -> Result<Option<T>, Error> {
    match result {
        Ok(value) => {
            if last_error.take().is_some() {
                tracing::info!("can {action} the store again");
            }
            Ok(Some(value))
        }
        Err(StoreError::Conflict) => Ok(None),
        Err(StoreError::Unavailable(cause)) => {
            if last_error.as_ref() != Some(&cause) {
                tracing::warn!(cause, "cannot {action} the store");
            }
            *last_error = Some(cause);
            Ok(None)
        }
        Err(StoreError::Broken(cause)) => Err(Error::Store(cause)),
    }
}
