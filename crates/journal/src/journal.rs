//! A snapshot, and a log of the deltas since.
//!
//! The sealed file `snapshot` holds a generation number and the state. Its log is
//! `deltas-<generation>`, whose format the snapshot's version also governs. A new generation's log
//! is made first and its snapshot renamed into place second, so that one rename switches both, and
//! no delta is ever replayed onto a snapshot of another history.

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
/// Keeps a small state from being rewritten at every other append.
const MIN_FOLD_BYTES: usize = 64 << 10;

/// A [`ClusterState`] kept in a folder. The caller keeps other processes out of it.
///
/// After a write fails, only [`Journal::start_over`] is accepted: a second sync can report success
/// for bytes that the first one lost.
#[derive(Debug)]
pub struct Journal {
    disk: Arc<dyn Disk>,
    folder: PathBuf,
    position: MetadataPosition,
    /// `None` until the first write.
    current: Option<Generation>,
    failed: bool,
}

#[derive(Debug)]
struct Generation {
    number: u64,
    snapshot_bytes: usize,
    log_bytes: usize,
}

impl Journal {
    /// Creates the folder if need be. An empty one holds the default state.
    ///
    /// An append that a crash cut short is dropped. Other damage is an error, and changes nothing.
    pub fn open(disk: Arc<dyn Disk>, folder: &Path) -> Result<(Journal, ClusterState), Error> {
        create_directory_durably(&*disk, folder)?;
        let is_unused = |log: &PathBuf| is_unused_first_log(&*disk, folder, log);
        let (current, state) =
            match read_checksummed(&*disk, &folder.join(SNAPSHOT), FORMAT_VERSION)? {
                Some(snapshot) => {
                    let (generation, state) = recover(&*disk, folder, &snapshot)?;
                    (Some(generation), state)
                }
                None if logs(&*disk, folder)?.iter().all(is_unused) => {
                    (None, ClusterState::default())
                }
                None => {
                    return Err(Error::corrupt(folder, "it holds deltas, but not their snapshot"));
                }
            };
        let (folder, position) = (folder.to_owned(), state.position());
        Ok((Journal { disk, folder, position, current, failed: false }, state))
    }

    /// Stores all of `deltas` or none, with one sync. `after` is the state that they lead to.
    pub fn append(&mut self, deltas: &[Delta], after: &ClusterState) -> Result<(), Error> {
        self.check_usable()?;
        let step = |at, delta: &Delta| delta.follows(at).then(|| delta.position());
        if deltas.iter().try_fold(self.position, step) != Some(after.position()) {
            return Err(Error::OutOfOrder(self.folder.clone()));
        }
        if deltas.is_empty() {
            return Ok(());
        }
        let frame = frame::encode(deltas);
        let has_room = |current: &&mut Generation| {
            current.log_bytes + frame.len() <= current.snapshot_bytes.max(MIN_FOLD_BYTES)
                // From a snapshot, an older release can tell its user that the level is too high.
                && !deltas.iter().any(Delta::raises_format_level)
        };
        let Some(current) = self.current.as_mut().filter(has_room) else {
            return self.replace(after);
        };
        let path = log_path(&self.folder, current.number);
        self.failed = true;
        write_durably(&*self.disk, &path, current.log_bytes as u64, &frame)?;
        current.log_bytes += frame.len();
        (self.position, self.failed) = (after.position(), false);
        Ok(())
    }

    /// Stores `state`, of any history, in place of what is there. A crash leaves one or the other.
    pub fn replace(&mut self, state: &ClusterState) -> Result<(), Error> {
        self.check_usable()?;
        self.failed = true;
        let number = self.current.as_ref().map_or(0, |current| current.number + 1);
        let path = log_path(&self.folder, number);
        let disk = &*self.disk;
        create_empty(disk, &path)?;
        disk.fsync(&path).map_err(Error::io("fsync", &path))?;
        fsync_directory(disk, &self.folder)?;
        let snapshot = [&number.to_be_bytes()[..], &state.encode()].concat();
        write_checksummed(disk, &self.folder.join(SNAPSHOT), FORMAT_VERSION, &snapshot)?;
        self.current = Some(Generation { number, snapshot_bytes: snapshot.len(), log_bytes: 0 });
        (self.position, self.failed) = (state.position(), false);
        // The state is stored whatever becomes of this, and the next snapshot tries again.
        if let Err(error) = remove_logs_except(disk, &self.folder, &path) {
            tracing::warn!("{error}");
        }
        Ok(())
    }

    /// Like [`Journal::replace`], but also after a failure. It writes new files only, and so relies
    /// on nothing that the failed write may have lost.
    pub fn start_over(&mut self, state: &ClusterState) -> Result<(), Error> {
        self.failed = false;
        self.replace(state)
    }

    pub fn has_failed(&self) -> bool {
        self.failed
    }

    fn check_usable(&self) -> Result<(), Error> {
        if self.failed { Err(Error::Failed(self.folder.clone())) } else { Ok(()) }
    }
}

fn recover(
    disk: &dyn Disk,
    folder: &Path,
    snapshot: &[u8],
) -> Result<(Generation, ClusterState), Error> {
    let snapshot_path = folder.join(SNAPSHOT);
    let (number, encoded) = snapshot
        .split_first_chunk()
        .ok_or_else(|| Error::corrupt(&snapshot_path, "it names no generation"))?;
    let number = u64::from_be_bytes(*number);
    let mut state = ClusterState::decode(encoded).map_err(unreadable(&snapshot_path))?;

    let path = log_path(folder, number);
    let bytes = read(disk, &path)?;
    let (deltas, log_bytes) = frame::decode(&bytes)
        .map_err(|at| Error::corrupt(&path, format!("the entry at byte {at} is damaged")))?;
    for encoded in deltas {
        let delta = Delta::decode(Bytes::copy_from_slice(encoded)).map_err(unreadable(&path))?;
        state = state.apply(&delta).map_err(unreadable(&path))?;
    }

    if log_bytes < bytes.len() {
        tracing::warn!(?path, bytes = bytes.len() - log_bytes, "dropping an unfinished append");
        disk.resize(&path, log_bytes as u64).map_err(Error::io("truncate", &path))?;
    }
    // The last process may have died between a write and its sync, and the caller will act on it.
    disk.fsync(&path).map_err(Error::io("fsync", &path))?;
    fsync_directory(disk, folder)?;
    Ok((Generation { number, snapshot_bytes: snapshot.len(), log_bytes }, state))
}

/// For bytes that passed their checksum: more likely a newer build's than damaged.
fn unreadable<E: ToString>(path: &Path) -> impl FnOnce(E) -> Error {
    move |cause| Error::Unreadable { path: path.to_owned(), reason: cause.to_string() }
}

fn log_path(folder: &Path, generation: u64) -> PathBuf {
    folder.join(format!("{LOG_PREFIX}{generation}"))
}

/// What a crash during the very first write leaves.
fn is_unused_first_log(disk: &dyn Disk, folder: &Path, log: &Path) -> bool {
    log == log_path(folder, 0) && disk.size_bytes(log).is_ok_and(|size| size == 0)
}

fn logs(disk: &dyn Disk, folder: &Path) -> Result<Vec<PathBuf>, Error> {
    let mut logs = Vec::new();
    for name in disk.list(folder).map_err(Error::io("list", folder))? {
        let generation = name.strip_prefix(LOG_PREFIX);
        if generation.is_some_and(|number| number.parse::<u64>().is_ok()) {
            logs.push(folder.join(name));
        }
    }
    Ok(logs)
}

fn remove_logs_except(disk: &dyn Disk, folder: &Path, kept: &Path) -> Result<(), Error> {
    let mut stale = logs(disk, folder)?.into_iter().filter(|log| log != kept);
    stale.try_for_each(|log| disk.remove(&log).map_err(Error::io("remove", &log)))
}
