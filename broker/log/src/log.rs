//! The log, and what it can answer from memory.

use std::io::{self, ErrorKind::NotFound};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use millrace_disk::Disk;
use millrace_ids::{LeaderEpoch, Offset, Timestamp};

use crate::error::LogError;
use crate::folder::Folder;
use crate::producers::ProducerStateMemory;
use crate::segment::Segment;
use crate::state::State;

/// One replica's copy of a partition. Dropping it does no I/O, and makes its reads stale.
#[derive(Debug)]
pub struct Log {
    pub(crate) folder: Arc<Folder>,
    pub(crate) config: LogConfig,
    pub(crate) state: State,
    pub(crate) synced: Offset,
    /// The segment last appended to and its path, so that an append need not spell it.
    pub(crate) appending_to: Option<(Offset, PathBuf)>,
    /// From this offset on, the producers and transactions lack batches that recovery could not
    /// read. A file named after it carries that over a restart.
    pub(crate) replay_from: Option<Offset>,
    pub(crate) has_salvage: bool,
}

/// When a new segment is started.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LogConfig {
    /// Exceeded only by a segment that holds a single append.
    pub segment_bytes: u64,
    /// Counted from the segment's first append.
    pub segment_age: Duration,
}

impl Log {
    /// A log at offset 0, whose folder the caller knows to be absent. This does no I/O.
    ///
    /// The log makes `dir` and its parent when it first needs them, and syncs the names of both. Any
    /// folder above those must be durable already.
    pub fn empty(disk: Arc<dyn Disk>, dir: PathBuf, config: LogConfig) -> Log {
        Log::empty_within(disk, dir, config, ProducerStateMemory::default())
    }

    pub(crate) fn empty_within(
        disk: Arc<dyn Disk>,
        dir: PathBuf,
        config: LogConfig,
        memory: ProducerStateMemory,
    ) -> Log {
        let mut state = State::default();
        state.attach(&memory);
        Log {
            folder: Arc::new(Folder::new(disk, dir, memory)),
            config,
            state,
            synced: Offset(0),
            appending_to: None,
            replay_from: None,
            has_salvage: false,
        }
    }

    /// Durably removes a log's folder with all that it holds, blocking on the disk. A missing one is
    /// fine. A crash may leave a part of it, which is fit only to be destroyed again.
    pub fn destroy(disk: &dyn Disk, dir: &Path) -> Result<(), LogError> {
        let unless_missing = |result: io::Result<()>| {
            result.or_else(|error| if error.kind() == NotFound { Ok(()) } else { Err(error) })
        };
        unless_missing(disk.remove_dir(dir)).map_err(|e| LogError::write("remove", dir, e))?;
        let parent = dir.parent().unwrap_or(dir);
        unless_missing(disk.fsync_dir(parent)).map_err(|e| LogError::io("sync", parent, e))
    }

    pub fn set_config(&mut self, config: LogConfig) {
        self.config = config;
    }

    pub fn first_stored_offset(&self) -> Offset {
        self.state.start
    }

    pub fn end_offset(&self) -> Offset {
        self.state.end
    }

    /// The size of the batches, without indexes.
    pub fn size_bytes(&self) -> u64 {
        self.state.segments.iter().map(Segment::size_bytes).sum()
    }

    /// Whether the log can check this producer's sequence numbers. It takes any from one that it
    /// does not know.
    pub fn knows_producer(&self, id: i64) -> bool {
        self.state.producers.knows(id)
    }

    /// The epoch of the last batch, even if retention has removed it.
    pub fn last_epoch(&self) -> Option<LeaderEpoch> {
        self.state.epochs.last()
    }

    /// The epoch that wrote `offset`; `None` from the end on. Of the epochs before the start, only
    /// the last is remembered.
    pub fn epoch_at(&self, offset: Offset) -> Option<LeaderEpoch> {
        self.state.epochs.at(offset).filter(|_| offset < self.state.end)
    }

    /// The log's largest epoch up to `epoch`, and where its next one starts, or else its end.
    ///
    /// The offset may lie before the log's start: an epoch keeps its true start through retention.
    pub fn end_offset_for_epoch(&self, epoch: LeaderEpoch) -> (Option<LeaderEpoch>, Offset) {
        self.state.epochs.end_of(epoch, self.state.end)
    }

    /// Each epoch and where it ends, the last first.
    pub fn epoch_ends(&self) -> impl Iterator<Item = (LeaderEpoch, Offset)> {
        let at_or_before = |epoch| {
            let (found, end) = self.end_offset_for_epoch(LeaderEpoch(epoch));
            Some((found?, end))
        };
        std::iter::successors(at_or_before(i32::MAX), move |(later, _)| at_or_before(later.0 - 1))
    }
}

impl Drop for Log {
    /// The files may be removed or opened by another log from now on.
    fn drop(&mut self) {
        self.folder.invalidate_jobs();
    }
}

pub(crate) fn is_older_than(age: Duration, then: Timestamp, now: Timestamp) -> bool {
    u128::try_from(now.0.saturating_sub(then.0)).is_ok_and(|age_ms| age_ms > age.as_millis())
}
