//! The cluster state in a locked folder.

use std::path::Path;
use std::sync::Arc;

use millrace_disk::FileDisk;
use millrace_journal::{Journal, LockedDirectory};
use millrace_metadata::{ClusterState, Delta};
use parking_lot::Mutex;

use crate::context::joined;
use crate::{Store, StoreError};

/// A journal uses a snapshot and one file of deltas at a time.
const MAX_OPEN_FILES: usize = 4;

/// The lock makes this the only writer, so no write can conflict.
#[derive(Debug)]
pub struct FileStore {
    state: Arc<ClusterState>,
    /// The lock goes with the journal, so that it outlasts a write whose caller has gone.
    files: Arc<Mutex<(Journal, LockedDirectory)>>,
}

impl FileStore {
    /// Creates the folder if need be, and locks it. This blocks.
    pub fn open(folder: impl AsRef<Path>) -> Result<FileStore, millrace_journal::Error> {
        let folder = LockedDirectory::acquire(folder)?;
        let disk = Arc::new(FileDisk::new(MAX_OPEN_FILES));
        let (journal, state) = Journal::open(disk, &folder.path().join("store"))?;
        Ok(FileStore { state: Arc::new(state), files: Arc::new(Mutex::new((journal, folder))) })
    }
}

impl Store for FileStore {
    async fn read(&mut self) -> Result<Arc<ClusterState>, StoreError> {
        Ok(self.state.clone())
    }

    async fn write(
        &mut self,
        delta: Option<Delta>,
        state: Arc<ClusterState>,
    ) -> Result<(), StoreError> {
        let files = self.files.clone();
        let writing = tokio::task::spawn_blocking(move || {
            let (journal, _) = &mut *files.lock();
            match delta {
                Some(delta) => journal.append(&[delta], &state),
                None => journal.replace(&state),
            }
            .map(|()| state)
        });
        let stopping = || StoreError::Unavailable("the process is stopping".to_owned());
        // A failed sync is never retried: the kernel may have dropped the pages.
        let written = joined(writing.await).ok_or_else(stopping)?;
        self.state = written.map_err(|error| StoreError::Broken(error.to_string()))?;
        Ok(())
    }
}
