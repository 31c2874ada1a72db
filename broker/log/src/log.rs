//! The [`Log`] type, and the queries that it serves from memory.

use std::io::{self, ErrorKind::NotFound};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use millrace_disk::Disk;
use millrace_ids::{LeaderEpoch, Offset};

use crate::directory::LogDirectory;
use crate::error::{FSYNC_ACTION, LogError};
use crate::producer_memory::ProducerStateMemory;
use crate::segment::Segment;
use crate::state::LogState;

/// One replica's log. Dropping it does no I/O, and makes its pending jobs stale.
#[derive(Debug)]
pub struct Log {
    /// The log shares its directory with the jobs that it plans.
    pub(crate) directory: Arc<LogDirectory>,
    /// The configuration decides when the active segment rolls.
    pub(crate) config: LogConfig,
    /// The state describes every batch in the log.
    pub(crate) state: LogState,
    /// The records below this offset are known to survive a power failure.
    ///
    /// Invariant: it never exceeds the log end offset.
    pub(crate) flushed_offset: Offset,
    /// This caches the base offset and the path of the segment that was last appended to, so that
    /// an append does not have to format the path.
    pub(crate) appending_to: Option<(Offset, PathBuf)>,
    /// From this offset on, the producer state lacks batches that could not be read. A file that is
    /// named after the offset preserves it across a restart.
    pub(crate) replay_from: Option<Offset>,
    /// This is set while the directory holds salvaged segments of a failed log.
    pub(crate) has_salvage: bool,
    /// The log may lack tombstones and transaction markers below this offset.
    pub(crate) purged: PurgedOffset,
}

/// The purged offset, in memory and on disk.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct PurgedOffset {
    /// The log may lack tombstones and transaction markers below this offset.
    pub(crate) current: Offset,
    /// This is the offset in the file's name. It differs from `current` only after a failure to
    /// rename or create the file.
    pub(crate) stored: Offset,
}

/// The limits at which the log rolls a new segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LogConfig {
    /// A segment exceeds this size only if it holds a single append.
    pub segment_bytes: u64,
    /// A segment's age counts from its first append.
    pub segment_age: Duration,
}

impl Log {
    /// Creates an empty log at offset 0, without any I/O. The caller must know that `dir` does not
    /// exist.
    ///
    /// The log creates `dir` and its parent when it first needs them, and makes both directory
    /// entries durable. Every directory above those must already be durable.
    pub fn empty(disk: Arc<dyn Disk>, dir: PathBuf, config: LogConfig) -> Log {
        Log::empty_with_memory(disk, dir, config, ProducerStateMemory::default())
    }

    pub(crate) fn empty_with_memory(
        disk: Arc<dyn Disk>,
        dir: PathBuf,
        config: LogConfig,
        memory: ProducerStateMemory,
    ) -> Log {
        let mut state = LogState::default();
        state.attach(&memory);
        Log {
            directory: Arc::new(LogDirectory::new(disk, dir, memory)),
            config,
            state,
            flushed_offset: Offset(0),
            appending_to: None,
            replay_from: None,
            has_salvage: false,
            purged: PurgedOffset::default(),
        }
    }

    /// Durably removes a log's directory and everything in it. This blocks on the disk, and
    /// succeeds if the directory is missing.
    ///
    /// A crash may leave part of the directory behind. That part must not be opened, only destroyed
    /// again.
    pub fn destroy(disk: &dyn Disk, dir: &Path) -> Result<(), LogError> {
        let unless_missing = |result: io::Result<()>| {
            result.or_else(|error| if error.kind() == NotFound { Ok(()) } else { Err(error) })
        };
        unless_missing(disk.remove_dir(dir))
            .map_err(|error| LogError::write("remove", dir, error))?;
        let parent = dir.parent().unwrap_or(dir);
        unless_missing(disk.fsync_dir(parent))
            .map_err(|error| LogError::io(FSYNC_ACTION, parent, error))
    }

    pub fn set_config(&mut self, config: LogConfig) {
        self.config = config;
    }

    /// Returns the base offset of the first segment. DeleteRecords may have hidden the records
    /// from here up to [`Log::log_start_offset`].
    pub fn first_stored_offset(&self) -> Offset {
        self.state.first_stored_offset
    }

    pub fn end_offset(&self) -> Offset {
        self.state.end_offset
    }

    /// Returns the size of the batches, not counting indexes.
    pub fn size_bytes(&self) -> u64 {
        self.state.segments.iter().map(Segment::size_bytes).sum()
    }

    /// Whether the log can check this producer's sequence numbers. The log accepts any sequence
    /// number from an unknown producer.
    pub fn knows_producer(&self, id: i64) -> bool {
        self.state.producers.knows(id)
    }

    /// Returns the leader epoch of the last batch, even if retention has removed that batch.
    pub fn last_epoch(&self) -> Option<LeaderEpoch> {
        self.state.epochs.last()
    }

    /// Returns the leader epoch that wrote `offset`, or `None` at and after the log end offset. Of
    /// the epochs before the first stored offset, only the last is remembered.
    pub fn epoch_at(&self, offset: Offset) -> Option<LeaderEpoch> {
        self.state.epochs.at(offset).filter(|_| offset < self.state.end_offset)
    }

    /// Returns the log's largest epoch that is not above `epoch`, and the offset at which the next
    /// epoch starts. If there is no next epoch, the offset is the log end offset.
    ///
    /// The offset may lie before the log start offset, because retention does not change where an
    /// epoch starts.
    pub fn end_offset_for_epoch(&self, epoch: LeaderEpoch) -> (Option<LeaderEpoch>, Offset) {
        self.state.epochs.end_of(epoch, self.state.end_offset)
    }

    /// Returns each leader epoch and its end offset, newest first.
    pub fn epoch_ends(&self) -> impl Iterator<Item = (LeaderEpoch, Offset)> {
        let at_or_before = |epoch| {
            let (found, end) = self.end_offset_for_epoch(LeaderEpoch(epoch));
            Some((found?, end))
        };
        std::iter::successors(at_or_before(i32::MAX), move |(later, _)| at_or_before(later.0 - 1))
    }

    /// Panics if the log's state in memory is inconsistent. Whatever comes from a client, a peer or
    /// a disk is validated before it reaches that state, so no input can make it so.
    pub(crate) fn check_invariants(&self) {
        let path = &self.directory.dir;
        let end_offset = self.end_offset();
        assert!(
            self.log_start_offset() <= end_offset,
            "the log start offset {} of {path:?} is above its log end offset {end_offset}",
            self.log_start_offset()
        );
        assert!(
            self.flushed_offset <= end_offset,
            "the flushed offset {} of {path:?} is above its log end offset {end_offset}",
            self.flushed_offset
        );
        debug_assert!(
            self.state.are_segments_contiguous(),
            "the segments of {path:?} do not lead from its first stored offset to its end"
        );
    }
}

impl Drop for Log {
    /// Makes the pending jobs stale, because the files may now be removed or opened by another
    /// `Log`.
    fn drop(&mut self) {
        self.directory.invalidate_jobs();
    }
}
