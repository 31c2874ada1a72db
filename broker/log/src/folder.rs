//! A log's folder, and what the log shares with its jobs.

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
use crate::error::{FileError, LogError};
use crate::producers::ProducerStateMemory;
use crate::sync::Durable;

#[derive(Debug)]
pub(crate) struct Folder {
    pub(crate) disk: Arc<dyn Disk>,
    pub(crate) dir: PathBuf,
    /// The budget for producers and aborted transactions, which all logs of a broker share.
    pub(crate) memory: ProducerStateMemory,
    /// Never held across a call to the disk.
    pub(crate) durable: Mutex<Durable>,
    /// The segments whose index the next checkpoint must write again.
    pub(crate) damaged_indexes: Mutex<BTreeSet<Offset>>,
    /// Files that compaction has replaced, which the next checkpoint removes.
    pub(crate) replaced: Mutex<BTreeSet<Name>>,
    pub(crate) corruption: Corruption,
    /// The offset in the name of [`Name::Floor`].
    pub(crate) floor_file: Mutex<Offset>,
    /// Rises before stored bytes are changed or given up, other than by retention.
    generation: AtomicU64,
    /// The log's start, raised before retention removes anything.
    start: AtomicI64,
    /// Why the files can no longer be written to.
    failure: OnceLock<String>,
}

/// The files that a log makes. It leaves any others in its folder alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Name {
    Checkpoint,
    NextCheckpoint,
    /// Present while a cut is not yet durable, in case the process dies before it is.
    Cutting,
    /// Says that the log is empty and starts here, whatever the other files say.
    Restart(Offset),
    Segment(SegmentId),
    Index(SegmentId),
    Producers(Offset),
    /// The log start offset, in case the checkpoint is lost.
    Floor(Offset),
    /// Says that the checkpoint's producers and transactions lack batches from this offset on.
    Replay(Offset),
    /// A segment of a log that has failed. It is no part of the log that has replaced that one.
    Salvage(SegmentId),
}

/// Compaction writes a segment anew under a higher version, so a name never stands for two contents.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SegmentId {
    pub(crate) base: Offset,
    pub(crate) version: u32,
}

impl SegmentId {
    pub(crate) fn first(base: Offset) -> SegmentId {
        SegmentId { base, version: 0 }
    }

    fn spelling(self, extension: &str) -> String {
        match self {
            SegmentId { base, version: 0 } => format!("{base:020}.{extension}"),
            SegmentId { base, version } => format!("{base:020}.{version}.{extension}"),
        }
    }
}

impl Name {
    fn parse(name: &str) -> Option<Name> {
        match name {
            "checkpoint" => return Some(Name::Checkpoint),
            "checkpoint.next" => return Some(Name::NextCheckpoint),
            "cutting" => return Some(Name::Cutting),
            _ => {}
        }
        let (stem, extension) = name.rsplit_once('.')?;
        let (digits, version) = stem.split_once('.').unwrap_or((stem, "0"));
        let offset = Offset(digits.parse().ok().filter(|&offset| offset >= 0)?);
        let id = SegmentId { base: offset, version: version.parse().ok()? };
        let parsed = match extension {
            "restart" => Name::Restart(offset),
            "log" => Name::Segment(id),
            "index" => Name::Index(id),
            "producers" => Name::Producers(offset),
            "floor" => Name::Floor(offset),
            "replay" => Name::Replay(offset),
            "salvage" => Name::Salvage(id),
            _ => return None,
        };
        (parsed.spelling() == name).then_some(parsed)
    }

    fn spelling(self) -> String {
        match self {
            Name::Checkpoint => "checkpoint".to_owned(),
            Name::NextCheckpoint => "checkpoint.next".to_owned(),
            Name::Cutting => "cutting".to_owned(),
            Name::Restart(start) => format!("{start:020}.restart"),
            Name::Segment(id) => id.spelling("log"),
            Name::Index(id) => id.spelling("index"),
            Name::Producers(base) => format!("{base:020}.producers"),
            Name::Floor(floor) => format!("{floor:020}.floor"),
            Name::Replay(from) => format!("{from:020}.replay"),
            Name::Salvage(id) => id.spelling("salvage"),
        }
    }

    /// The base of the segment that the file belongs to.
    pub(crate) fn segment(self) -> Option<Offset> {
        match self {
            Name::Segment(id) | Name::Index(id) => Some(id.base),
            Name::Producers(base) => Some(base),
            _ => None,
        }
    }
}

impl Folder {
    pub(crate) fn new(disk: Arc<dyn Disk>, dir: PathBuf, memory: ProducerStateMemory) -> Folder {
        Folder {
            disk,
            dir,
            memory,
            durable: Mutex::default(),
            damaged_indexes: Mutex::default(),
            replaced: Mutex::default(),
            corruption: Corruption::default(),
            floor_file: Mutex::default(),
            generation: AtomicU64::new(0),
            start: AtomicI64::new(0),
            failure: OnceLock::new(),
        }
    }

    pub(crate) fn path(&self, name: Name) -> PathBuf {
        self.dir.join(name.spelling())
    }

    pub(crate) fn list(&self) -> Result<BTreeSet<Name>, LogError> {
        match self.disk.list(&self.dir) {
            Ok(names) => Ok(names.iter().filter_map(|name| Name::parse(name)).collect()),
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
        self.disk.write(path, position, bytes).map_err(|e| LogError::write("write to", path, e))
    }

    pub(crate) fn resize(&self, path: &Path, size_bytes: u64) -> Result<(), LogError> {
        self.disk.resize(path, size_bytes).map_err(|error| LogError::write("cut", path, error))
    }

    /// Makes `bytes` the file's durable content. Storing the same bytes again is safe in a crash.
    pub(crate) fn store(&self, path: &Path, bytes: &[u8]) -> Result<(), LogError> {
        self.create(path)?;
        self.write(path, 0, bytes)?;
        self.resize(path, bytes.len() as u64)?;
        if self.sync(path)? == FsyncOutcome::Unverified && self.load(path)? != bytes {
            return Err(self.fail(LogError::corrupt(path, "it does not read back as written")));
        }
        Ok(())
    }

    /// Reads bytes that are known to have been written.
    pub(crate) fn read(
        &self,
        path: &Path,
        at: u64,
        size_bytes: usize,
    ) -> Result<Vec<u8>, LogError> {
        self.disk.read(path, at, size_bytes).map_err(|error| unreadable(path, error))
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

    pub(crate) fn remove(&self, name: Name) -> Result<(), LogError> {
        let path = self.path(name);
        match self.disk.remove(&path) {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                Err(LogError::write("remove", &path, error))
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn sync(&self, path: &Path) -> Result<FsyncOutcome, LogError> {
        self.disk.fsync(path).map_err(|error| self.failed_sync(path, error))
    }

    pub(crate) fn sync_dir(&self) -> Result<(), LogError> {
        self.disk.fsync_dir(&self.dir).map_err(|error| self.failed_sync(&self.dir, error))
    }

    /// Makes the folder's own name durable, and its parent's.
    pub(crate) fn sync_parents(&self) -> Result<(), LogError> {
        let sync = |dir| self.disk.fsync_dir(dir).map_err(|error| self.failed_sync(dir, error));
        self.dir.ancestors().skip(1).take(2).try_for_each(sync)
    }

    /// A second sync would report success for pages that the first one dropped, so there is none.
    fn failed_sync(&self, path: &Path, error: io::Error) -> LogError {
        let error = LogError::io("sync", path, error);
        if error.is_fatal() { self.fail(error) } else { error }
    }

    /// Refuses all further changes, and makes `error` a fatal one.
    pub(crate) fn fail(&self, error: LogError) -> LogError {
        self.failure.get_or_init(|| error.to_string());
        match error {
            LogError::Write(error) | LogError::OutOfDescriptors(error) => LogError::Io(error),
            other => other,
        }
    }

    pub(crate) fn check_writable(&self) -> Result<(), LogError> {
        let Some(failure) = self.failure.get() else { return Ok(()) };
        let source = io::Error::other(format!("it failed earlier: {failure}"));
        Err(LogError::Io(FileError { action: "change", path: self.dir.clone(), source }))
    }

    pub(crate) fn generation(&self) -> u64 {
        self.generation.load(Ordering::SeqCst)
    }

    pub(crate) fn invalidate_jobs(&self) {
        self.generation.fetch_add(1, Ordering::SeqCst);
    }

    pub(crate) fn set_start(&self, start: Offset) {
        self.start.store(start.0, Ordering::SeqCst);
    }

    /// Asked after reading from `from` on: if it holds, nothing read had been changed or removed.
    pub(crate) fn still_holds(&self, generation: u64, from: Offset) -> bool {
        self.generation() == generation && self.start.load(Ordering::SeqCst) <= from.0
    }
}

fn unreadable(path: &Path, error: io::Error) -> LogError {
    match error.kind() {
        ErrorKind::NotFound => LogError::corrupt(path, "it is missing"),
        ErrorKind::UnexpectedEof => LogError::corrupt(path, "it is shorter than what was written"),
        _ if is_bad_block(&error) => LogError::corrupt(path, error),
        _ => LogError::io("read", path, error),
    }
}

/// The device cannot read a block, or a checksum of the device or the file system is wrong.
fn is_bad_block(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::IO | Errno::BADMSG | Errno::ILSEQ))
}
