//! A store that keeps the cluster state in a locked directory.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use millrace_coordinator_runtime::{Store, StoreError};
use millrace_disk::FileDisk;
use millrace_journal::{Journal, LockedDirectory};
use millrace_metadata::{ClusterState, Delta};
use parking_lot::Mutex;

/// A journal uses a snapshot and one file of deltas at a time.
const MAX_OPEN_FILES: usize = 4;

/// The directory's lock makes this store the only writer, so no write can conflict.
#[derive(Debug)]
pub struct FileStore {
    state: Arc<ClusterState>,
    /// The lock is kept with the journal, so that it outlasts a write whose caller was cancelled.
    files: Arc<Mutex<(Journal, LockedDirectory)>>,
}

impl FileStore {
    /// Creates the directory if it is missing, locks it, and loads the state. This blocks.
    pub fn open(directory: impl AsRef<Path>) -> Result<FileStore, millrace_journal::Error> {
        let directory = LockedDirectory::acquire(directory)?;
        let disk = Arc::new(FileDisk::new(MAX_OPEN_FILES));
        let (journal, state) = Journal::open(disk, &directory.path().join("store"))?;
        Ok(FileStore { state: Arc::new(state), files: Arc::new(Mutex::new((journal, directory))) })
    }
}

impl Store for FileStore {
    async fn deployment_id(&mut self) -> Result<String, StoreError> {
        let path = self.files.lock().1.path().to_owned();
        identify_directory(&path)
            .map_err(|error| StoreError::Unavailable(format!("{}: {error}", path.display())))
    }

    async fn read(&mut self) -> Result<Arc<ClusterState>, StoreError> {
        Ok(self.state.clone())
    }

    async fn write(
        &mut self,
        delta: Option<Delta>,
        state: Arc<ClusterState>,
    ) -> Result<(), StoreError> {
        let files = self.files.clone();
        let new_state = state.clone();
        let writing = tokio::task::spawn_blocking(move || {
            let (journal, _) = &mut *files.lock();
            match delta {
                Some(delta) => journal.append(&[delta], &new_state),
                None => journal.replace(&new_state),
            }
        });
        match writing.await {
            Ok(Ok(())) => {
                self.state = state;
                Ok(())
            }
            // A failed fsync is never retried, because the kernel may have dropped the pages.
            Ok(Err(error)) => Err(StoreError::Broken(error.to_string())),
            Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
            Err(_) => Err(StoreError::Unavailable("the process is stopping".to_owned())),
        }
    }
}

/// A copy of the directory differs in its inode or its creation time, and a mounted snapshot in its path.
fn identify_directory(path: &Path) -> io::Result<String> {
    let (path, metadata) = (path.canonicalize()?, path.metadata()?);
    // Some file systems do not record when a directory was created.
    let created = metadata.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    Ok(format!("{}:{}:{}", path.display(), metadata.ino(), created.unwrap_or_default().as_nanos()))
}
