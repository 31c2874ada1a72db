//! The journal, which is a snapshot and a log of the deltas since that snapshot.
//!
//! The checksummed file `snapshot` holds a generation number and the cluster state. Its log is
//! `deltas-<generation>`, and the snapshot's format version applies to the log too. A new
//! generation's log is created first, and its snapshot is then renamed into place. That one rename
//! switches both files, so no delta is ever replayed onto a snapshot of another history.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use millrace_disk::Disk;
use millrace_metadata::{ClusterState, Delta, MetadataPosition};

use crate::files::{create_empty, fsync_directory, read, write_durably};
use crate::{Error, create_directory_durably, frame, read_checksummed, write_checksummed};

const FORMAT_VERSION: u32 = 1;
const SNAPSHOT: &str = "snapshot";
const LOG_PREFIX: &str = "deltas-";
/// The delta log may grow to the snapshot's size or to this size, whichever is larger. This keeps a
/// small state from being rewritten every few appends.
const MIN_LOG_LIMIT_BYTES: usize = 64 << 10;

/// A [`ClusterState`] that is stored in a directory. The caller must keep other processes out of
/// that directory.
///
/// After a failed write the journal accepts only [`Journal::start_over`], because a second fsync
/// can report success for bytes that the first one lost.
#[derive(Debug)]
pub struct Journal {
    disk: Arc<dyn Disk>,
    directory: PathBuf,
    /// This is the position of the stored state. The next delta must follow it.
    position: MetadataPosition,
    /// This is `None` until the first write.
    current: Option<Generation>,
    /// This is set before each write, and cleared once the write has succeeded.
    has_failed: bool,
}

/// A snapshot and its delta log.
#[derive(Debug)]
struct Generation {
    /// Each new snapshot takes the next number.
    number: u64,
    /// This is the size of the snapshot's contents.
    snapshot_bytes: usize,
    /// This is the size of the log's complete frames. The next frame is written here.
    log_bytes: usize,
}

impl Journal {
    /// Opens the journal, and creates its directory if necessary. An empty directory holds the
    /// default state.
    ///
    /// An append that a crash interrupted is dropped. Any other corruption is an error, and changes
    /// no file.
    pub fn open(disk: Arc<dyn Disk>, directory: &Path) -> Result<(Journal, ClusterState), Error> {
        create_directory_durably(&*disk, directory)?;
        let is_unused = |log: &PathBuf| is_unused_first_log(&*disk, directory, log);
        let (current, state) =
            match read_checksummed(&*disk, &directory.join(SNAPSHOT), FORMAT_VERSION)? {
                Some(snapshot) => {
                    let (generation, state) = recover(&*disk, directory, &snapshot)?;
                    (Some(generation), state)
                }
                None if logs(&*disk, directory)?.iter().all(is_unused) => {
                    (None, ClusterState::default())
                }
                None => {
                    return Err(Error::corrupt(
                        directory,
                        "the directory holds deltas, but not their snapshot",
                    ));
                }
            };
        let directory = directory.to_owned();
        let position = state.position();
        Ok((Journal { disk, directory, position, current, has_failed: false }, state))
    }

    /// Stores all of `deltas` or none of them, normally with one fsync. `after` is the state that
    /// they lead to.
    pub fn append(&mut self, deltas: &[Delta], after: &ClusterState) -> Result<(), Error> {
        self.check_usable()?;
        let step = |position, delta: &Delta| delta.follows(position).then(|| delta.position());
        if deltas.iter().try_fold(self.position, step) != Some(after.position()) {
            return Err(Error::OutOfOrder(self.directory.clone()));
        }
        if deltas.is_empty() {
            return Ok(());
        }
        let frame = frame::encode(deltas);
        let fits_in_log = |current: &&mut Generation| {
            current.log_bytes + frame.len() <= current.snapshot_bytes.max(MIN_LOG_LIMIT_BYTES)
                // A new format level gets a snapshot, from which an older release can report that
                // the level is too high.
                && !deltas.iter().any(Delta::raises_format_level)
        };
        let Some(current) = self.current.as_mut().filter(fits_in_log) else {
            return self.replace(after);
        };
        let path = log_path(&self.directory, current.number);
        self.has_failed = true;
        write_durably(&*self.disk, &path, current.log_bytes as u64, &frame)?;
        current.log_bytes += frame.len();
        self.position = after.position();
        self.has_failed = false;
        Ok(())
    }

    /// Replaces the stored state with `state`, which may be of another history. A crash leaves
    /// either the old state or the new one.
    pub fn replace(&mut self, state: &ClusterState) -> Result<(), Error> {
        self.check_usable()?;
        self.has_failed = true;
        let number = self.current.as_ref().map_or(0, |current| current.number + 1);
        let path = log_path(&self.directory, number);
        let disk = &*self.disk;
        create_empty(disk, &path)?;
        disk.fsync(&path).map_err(Error::io("fsync", &path))?;
        fsync_directory(disk, &self.directory)?;
        let snapshot = [&number.to_be_bytes()[..], &state.encode()].concat();
        write_checksummed(disk, &self.directory.join(SNAPSHOT), FORMAT_VERSION, &snapshot)?;
        self.current = Some(Generation { number, snapshot_bytes: snapshot.len(), log_bytes: 0 });
        self.position = state.position();
        self.has_failed = false;
        // The state is stored even if this fails, and the next snapshot tries again.
        if let Err(error) = remove_logs_except(disk, &self.directory, &path) {
            tracing::warn!("{error}");
        }
        Ok(())
    }

    /// Replaces the stored state like [`Journal::replace`], even after a failure. It writes only
    /// new files, so it relies on nothing that the failed write may have lost.
    pub fn start_over(&mut self, state: &ClusterState) -> Result<(), Error> {
        self.has_failed = false;
        self.replace(state)
    }

    pub fn has_failed(&self) -> bool {
        self.has_failed
    }

    fn check_usable(&self) -> Result<(), Error> {
        if self.has_failed { Err(Error::Failed(self.directory.clone())) } else { Ok(()) }
    }
}

fn recover(
    disk: &dyn Disk,
    directory: &Path,
    snapshot: &[u8],
) -> Result<(Generation, ClusterState), Error> {
    let snapshot_path = directory.join(SNAPSHOT);
    let (number, encoded) = snapshot
        .split_first_chunk()
        .ok_or_else(|| Error::corrupt(&snapshot_path, "the snapshot has no generation number"))?;
    let number = u64::from_be_bytes(*number);
    let mut state = ClusterState::decode(encoded).map_err(unreadable(&snapshot_path))?;

    let path = log_path(directory, number);
    let bytes = read(disk, &path)?;
    let (deltas, log_bytes) = frame::decode(&bytes).map_err(|position| {
        Error::corrupt(&path, format!("the entry at byte {position} is invalid"))
    })?;
    for encoded in deltas {
        let delta = Delta::decode(Bytes::copy_from_slice(encoded)).map_err(unreadable(&path))?;
        state = state.apply(&delta).map_err(unreadable(&path))?;
    }

    if log_bytes < bytes.len() {
        tracing::warn!(?path, bytes = bytes.len() - log_bytes, "dropping an unfinished append");
        disk.resize(&path, log_bytes as u64).map_err(Error::io("truncate", &path))?;
    }
    // The previous process may have died between a write and its fsync. The caller will act on that
    // write, so it must be durable.
    disk.fsync(&path).map_err(Error::io("fsync", &path))?;
    fsync_directory(disk, directory)?;
    Ok((Generation { number, snapshot_bytes: snapshot.len(), log_bytes }, state))
}

/// Builds the error for bytes that have a correct checksum but cannot be decoded. They more likely
/// come from a newer release than from corruption.
fn unreadable<E: ToString>(path: &Path) -> impl FnOnce(E) -> Error {
    move |cause| Error::Unreadable { path: path.to_owned(), reason: cause.to_string() }
}

fn log_path(directory: &Path, generation: u64) -> PathBuf {
    directory.join(format!("{LOG_PREFIX}{generation}"))
}

/// Whether this is the empty log that a crash during the journal's very first write leaves behind.
fn is_unused_first_log(disk: &dyn Disk, directory: &Path, log: &Path) -> bool {
    log == log_path(directory, 0) && disk.size_bytes(log).is_ok_and(|size| size == 0)
}

fn logs(disk: &dyn Disk, directory: &Path) -> Result<Vec<PathBuf>, Error> {
    let mut logs = Vec::new();
    for name in disk.list(directory).map_err(Error::io("list", directory))? {
        let generation = name.strip_prefix(LOG_PREFIX);
        if generation.is_some_and(|number| number.parse::<u64>().is_ok()) {
            logs.push(directory.join(name));
        }
    }
    Ok(logs)
}

fn remove_logs_except(disk: &dyn Disk, directory: &Path, kept: &Path) -> Result<(), Error> {
    let mut stale = logs(disk, directory)?.into_iter().filter(|log| log != kept);
    stale.try_for_each(|log| disk.remove(&log).map_err(Error::io("remove", &log)))
}
