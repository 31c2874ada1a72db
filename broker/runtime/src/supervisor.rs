//! Spawns a broker's tasks, and stops them all when the broker halts or fails.
//!
//! The broker halts when these tasks are cancelled.

use std::sync::Arc;

use millrace_runtime::{Runtime, TaskScope};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::error::Error;

/// Clones supervise the same broker.
///
/// Work whose outcome a shutdown waits for, such as a flush, must outlive the halt. It is spawned
/// directly on [`Supervisor::runtime`].
#[derive(Clone, Debug)]
pub struct Supervisor {
    tasks: TaskScope,
    first_failure: Arc<Mutex<Option<Error>>>,
}

impl Supervisor {
    pub fn new(runtime: Arc<dyn Runtime>) -> Supervisor {
        Supervisor { tasks: TaskScope::new(runtime), first_failure: Arc::default() }
    }

    pub fn runtime(&self) -> &Arc<dyn Runtime> {
        self.tasks.runtime()
    }

    /// Runs `task` until the broker halts. Any thread may call this.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(task);
    }

    /// Returns a scope whose tasks end when it is cancelled, or when the broker halts.
    pub fn child_scope(&self) -> TaskScope {
        self.tasks.child()
    }

    /// Returns the token that is cancelled when the broker halts.
    pub fn halted(&self) -> &CancellationToken {
        self.tasks.cancellation()
    }

    /// Halts the broker without a clean shutdown.
    pub fn fail(&self, error: Error) {
        self.first_failure.lock().get_or_insert(error);
        self.tasks.cancel();
    }

    pub(crate) fn take_failure(&self) -> Option<Error> {
        self.first_failure.lock().take()
    }
}
