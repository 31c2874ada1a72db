//! The lock that keeps a second process out of the data directory.

use std::sync::Arc;

use millrace_journal::LockedDirectory;

/// Whatever writes to the data directory holds a clone, so the lock outlasts every task and disk job.
pub(crate) type DirectoryLock = Option<Arc<LockedDirectory>>;
