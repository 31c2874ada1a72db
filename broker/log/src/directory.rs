//! A log's directory: the operations on its files, and the state that the log shares
//! with its jobs.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use millrace_disk::{Disk, FsyncOutcome};
use millrace_ids::Offset;
use parking_lot::Mutex;
use rustix::io::Errno;

use crate::corruption::Corruption;
use crate::durable_state::DurableState;
use crate::error::{FSYNC_ACTION, FileError, LogError};
use crate::file_name::{FileName, SegmentId};
use crate::producer_memory::ProducerStateMemory;

#[derive(Debug)]
pub(crate) struct LogDirectory {
    /// All file operations go through this disk.
    pub(crate) disk: Arc<dyn Disk>,
    /// This is the directory's path.
    pub(crate) dir: PathBuf,
    /// All logs of a broker share this budget for producer state and aborted transactions.
    pub(crate) memory: ProducerStateMemory,
    /// This describes what a power failure would leave. The lock is never held during a disk
    /// operation.
    pub(crate) durable: Mutex<DurableState>,
    /// The next checkpoint must rebuild the indexes of the segments with these base offsets.
    pub(crate) corrupt_indexes: Mutex<BTreeSet<Offset>>,
    /// Compaction or a repair has replaced these files. The next checkpoint removes them.
    pub(crate) replaced: Mutex<BTreeSet<FileName>>,
    /// This is the corruption that has been found and not yet repaired.
    pub(crate) corruption: Corruption,
    /// This is the offset in the name of the [`FileName::LogStartOffset`] file.
    pub(crate) start_offset_file: Mutex<Offset>,
    /// A job is stale if this number has changed since the job was planned.
    ///
    /// Invariant: it increases before any stored bytes are changed or removed, except by retention.
    generation: AtomicU64,
    /// A read from below this offset is stale.
    ///
    /// Invariant: it increases before retention removes any file.
    first_stored_offset: AtomicI64,
    /// Once this holds a reason, the log rejects every change.
    failure: OnceLock<String>,
}

impl LogDirectory {
    pub(crate) fn new(
        disk: Arc<dyn Disk>,
        dir: PathBuf,
        memory: ProducerStateMemory,
    ) -> LogDirectory {
        LogDirectory {
            disk,
            dir,
            memory,
            durable: Mutex::default(),
            corrupt_indexes: Mutex::default(),
            replaced: Mutex::default(),
            corruption: Corruption::default(),
            start_offset_file: Mutex::default(),
            generation: AtomicU64::new(0),
            first_stored_offset: AtomicI64::new(0),
            failure: OnceLock::new(),
        }
    }

    pub(crate) fn path(&self, name: FileName) -> PathBuf {
        self.dir.join(name.to_file_name())
    }

    pub(crate) fn list(&self) -> Result<BTreeSet<FileName>, LogError> {
        match self.disk.list(&self.dir) {
            Ok(names) => Ok(names.iter().filter_map(|name| FileName::parse(name)).collect()),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(BTreeSet::new()),
            Err(error) => Err(LogError::io("list", &self.dir, error)),
        }
    }

    pub(crate) fn create_dir(&self) -> Result<(), LogError> {
        self.disk.create_dir(&self.dir).map_err(|error| LogError::write("create", &self.dir, error))
    }

    pub(crate) fn create(&self, path: &Path) -> Result<(), LogError> {
        self.disk.create(path).map_err(|error| LogError::write("create", path, error))
    }

    pub(crate) fn write(&self, path: &Path, position: u64, bytes: &[u8]) -> Result<(), LogError> {
        self.disk
            .write(path, position, bytes)
            .map_err(|error| LogError::write("write to", path, error))
    }

    pub(crate) fn resize(&self, path: &Path, size_bytes: u64) -> Result<(), LogError> {
        self.disk.resize(path, size_bytes).map_err(|error| LogError::write("truncate", path, error))
    }

    /// Durably replaces the file's contents with `bytes`. This is not atomic, but it is crash-safe
    /// if the file already holds the same bytes.
    pub(crate) fn store(&self, path: &Path, bytes: &[u8]) -> Result<(), LogError> {
        self.create(path)?;
        self.write(path, 0, bytes)?;
        self.resize(path, bytes.len() as u64)?;
        if self.fsync(path)? == FsyncOutcome::Unverified && self.load(path)? != bytes {
            return Err(
                self.fail(LogError::corrupt(path, "the file does not read back as written"))
            );
        }
        Ok(())
    }

    /// Reads bytes that are known to have been written, so missing bytes are corruption.
    pub(crate) fn read(
        &self,
        path: &Path,
        position: u64,
        size_bytes: usize,
    ) -> Result<Vec<u8>, LogError> {
        self.disk.read(path, position, size_bytes).map_err(|error| unreadable(path, error))
    }

    pub(crate) fn size_bytes(&self, path: &Path) -> Result<u64, LogError> {
        self.disk.size_bytes(path).map_err(|error| unreadable(path, error))
    }

    pub(crate) fn size_if_present(&self, path: &Path) -> Result<Option<u64>, LogError> {
        match self.size_bytes(path) {
            Ok(size_bytes) => Ok(Some(size_bytes)),
            Err(LogError::Corrupt { .. }) => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub(crate) fn load(&self, path: &Path) -> Result<Vec<u8>, LogError> {
        self.read(path, 0, self.size_bytes(path)? as usize)
    }

    pub(crate) fn remove(&self, name: FileName) -> Result<(), LogError> {
        let path = self.path(name);
        match self.disk.remove(&path) {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                Err(LogError::write("remove", &path, error))
            }
            _ => Ok(()),
        }
    }

    /// Removes a segment that was never part of the log. If that fails, the next open removes it.
    pub(crate) fn remove_unused_segment(&self, id: SegmentId) {
        _ = self.remove(FileName::Segment(id));
        _ = self.remove(FileName::Index(id));
    }

    pub(crate) fn fsync(&self, path: &Path) -> Result<FsyncOutcome, LogError> {
        self.disk.fsync(path).map_err(|error| self.failed_fsync(path, error))
    }

    pub(crate) fn fsync_dir(&self) -> Result<(), LogError> {
        self.disk.fsync_dir(&self.dir).map_err(|error| self.failed_fsync(&self.dir, error))
    }

    /// Makes the directory's own entry durable, and its parent's entry.
    pub(crate) fn fsync_parents(&self) -> Result<(), LogError> {
        let fsync = |dir| self.disk.fsync_dir(dir).map_err(|error| self.failed_fsync(dir, error));
        self.dir.ancestors().skip(1).take(2).try_for_each(fsync)
    }

    /// Fails the log. An fsync is never retried, because a second one would report success for
    /// pages that the first one dropped.
    fn failed_fsync(&self, path: &Path, error: io::Error) -> LogError {
        let error = LogError::io(FSYNC_ACTION, path, error);
        if error.is_fatal() { self.fail(error) } else { error }
    }

    /// Makes the log reject all further changes, and returns `error` as a fatal error.
    pub(crate) fn fail(&self, error: LogError) -> LogError {
        self.failure.get_or_init(|| error.to_string());
        match error {
            LogError::Write(error) | LogError::OutOfDescriptors(error) => LogError::Io(error),
            other => other,
        }
    }

    pub(crate) fn check_writable(&self) -> Result<(), LogError> {
        let Some(failure) = self.failure.get() else { return Ok(()) };
        let source = io::Error::other(format!("the log failed earlier: {failure}"));
        Err(LogError::Io(FileError { action: "change", path: self.dir.clone(), source }))
    }

    pub(crate) fn generation(&self) -> u64 {
        self.generation.load(Ordering::SeqCst)
    }

    pub(crate) fn invalidate_jobs(&self) {
        self.generation.fetch_add(1, Ordering::SeqCst);
    }

    pub(crate) fn set_start(&self, first_stored_offset: Offset) {
        self.first_stored_offset.store(first_stored_offset.0, Ordering::SeqCst);
    }

    /// Whether the records from `from` on are unchanged since `generation`. A job checks this after
    /// it has read them.
    pub(crate) fn is_unchanged_since(&self, generation: u64, from: Offset) -> bool {
        self.generation() == generation && self.first_stored_offset.load(Ordering::SeqCst) <= from.0
    }
}

fn unreadable(path: &Path, error: io::Error) -> LogError {
    match error.kind() {
        ErrorKind::NotFound => LogError::corrupt(path, "the file is missing"),
        ErrorKind::UnexpectedEof => {
            LogError::corrupt(path, "the file is shorter than what was written")
        }
        _ if is_bad_block(&error) => LogError::corrupt(path, error),
        _ => LogError::io("read", path, error),
    }
}

/// Whether the device cannot read a block, or a checksum of the device or the file system is wrong.
fn is_bad_block(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::IO | Errno::BADMSG | Errno::ILSEQ))
}
