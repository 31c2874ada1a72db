//! Rebuilding the producer state and the aborted transactions from the batches.

use millrace_ids::Offset;
use millrace_kafka_wire::batch::TransactionMarker;

use crate::cursor::BatchCursor;
use crate::directory::LogDirectory;
use crate::error::LogError;
use crate::file_name::FileName;
use crate::log::Log;
use crate::replay::{replay_producers, unknown_producers};
use crate::segment::{Segment, Snapshot};
use crate::state::LogState;

/// Replays the log after a repair. Recovery or a truncation skipped batches that it could not read,
/// so the replay reads from before those batches to the end of the log.
#[derive(Debug)]
pub(super) struct Replay {
    /// These were the log's segments when the replay was planned.
    segments: Vec<Segment>,
    /// The replay starts at this segment base offset. The producer snapshots after it are wrong.
    start: Offset,
    /// The replay builds this state. Only its producers, aborted transactions and end offset are
    /// used.
    replayed: LogState,
}

impl Replay {
    pub(super) fn new(log: &Log, from: Offset) -> Replay {
        let segments = log.state.segments.clone();
        let first =
            segments.iter().rev().find(|segment| segment.base_offset <= from).or(segments.first());
        let start = first.map_or(log.state.end_offset, |first| first.base_offset);
        Replay { segments, start, replayed: LogState::empty_at(start) }
    }

    pub(super) fn run(
        &mut self,
        directory: &LogDirectory,
        generation: u64,
    ) -> Result<(), LogError> {
        let begun = self.segments.partition_point(|segment| segment.base_offset <= self.start);
        self.replayed.attach(&directory.memory);
        self.replayed.start_segment();
        self.replayed.producers = replay_producers(directory, &self.segments[..begun], self.start)?;
        replay(directory, generation, &self.segments, &mut self.replayed)
    }

    pub(super) fn finish(mut self, log: &mut Log) -> Result<(), LogError> {
        let directory = &log.directory;
        let state = &mut log.state;
        // Replay the few batches that were appended while the job ran. They are in the page cache.
        replay(directory, directory.generation(), &state.segments, &mut self.replayed)?;
        let mut aborted = state.aborted.clone();
        aborted.truncate(self.start);
        aborted.extend(self.replayed.aborted.iter());
        self.replayed.aborted.check_readable()?;
        self.replayed.producers.check_readable()?;
        state.producers = self.replayed.producers;
        state.aborted = aborted;
        let mut outdated = directory.replaced.lock();
        for segment in state.segments.iter_mut().filter(|segment| segment.base_offset > self.start)
        {
            // The scrubber will find these snapshots missing, and have them rebuilt.
            segment.snapshot = Snapshot::Saved;
            outdated.insert(FileName::Producers(segment.base_offset));
        }
        outdated.extend(log.replay_from.take().map(FileName::Replay));
        directory.request_checkpoint();
        Ok(())
    }
}

impl Log {
    /// Fails with a retriable error while the producer state may lack batches. A producer's retry
    /// of such a batch would be stored twice.
    pub fn check_producer_state_complete(&self) -> Result<(), LogError> {
        match self.replay_from {
            Some(offset) => Err(unknown_producers(&self.directory, offset)),
            None => Ok(()),
        }
    }

    /// Durably records that the producer state lacks some batches from `from` on.
    pub(crate) fn require_replay(&mut self, from: Offset) -> Result<(), LogError> {
        if self.replay_from.is_some_and(|earlier| earlier <= from) {
            return Ok(());
        }
        self.directory.create(&self.directory.path(FileName::Replay(from)))?;
        self.directory.fsync_dir()?;
        match self.replay_from.replace(from) {
            Some(later) => self.directory.remove(FileName::Replay(later)),
            None => Ok(()),
        }
    }
}

fn replay(
    directory: &LogDirectory,
    generation: u64,
    segments: &[Segment],
    replayed: &mut LogState,
) -> Result<(), LogError> {
    let from = replayed.end_offset;
    for segment in segments.iter().filter(|segment| segment.end_offset() > from) {
        let mut cursor = BatchCursor::seek(directory, segment, from)?;
        while let Some((header, batch)) = cursor.next_batch()? {
            if directory.generation() != generation {
                return Err(LogError::Stale);
            }
            replayed.record(&header, TransactionMarker::read(&header, batch), None);
        }
    }
    Ok(())
}

/// Rewrites the producer snapshot of the last of `segments`.
pub(super) fn rebuild_snapshot(
    directory: &LogDirectory,
    segments: &[Segment],
) -> Result<(), LogError> {
    let base_offset = segments.last().expect("a snapshot belongs to a segment").base_offset;
    let path = directory.path(FileName::Producers(base_offset));
    // A missing snapshot gets no warning, because compaction and repairs leave some segments
    // without one.
    if directory.size_if_present(&path)?.is_some() {
        tracing::warn!(?path, "rebuilding a corrupt producer snapshot");
    }
    match replay_producers(directory, segments, base_offset)?.snapshot_file() {
        Some(snapshot) => snapshot.store(directory, &path),
        None => directory.remove(FileName::Producers(base_offset)),
    }
}
