//! Deriving producers and transactions from the batches again.

use millrace_ids::Offset;
use millrace_kafka_wire::batch::TransactionMarker;

use crate::cursor::Cursor;
use crate::error::LogError;
use crate::folder::{Folder, Name};
use crate::log::Log;
use crate::replay::{replay_producers, unknown_producers};
use crate::segment::{Segment, Snapshot};
use crate::state::State;

/// Recovery has passed over batches that it could not read. Now that they are repaired, this reads
/// the log from before them to its end.
#[derive(Debug)]
pub(super) struct Replay {
    segments: Vec<Segment>,
    /// The base of the first segment that is read. The snapshots after it are wrong.
    start: Offset,
    /// Only its producers, aborted transactions and end are used.
    replayed: State,
}

impl Replay {
    pub(super) fn new(log: &Log, from: Offset) -> Replay {
        let segments = log.state.segments.clone();
        let first = segments.iter().rev().find(|segment| segment.base <= from).or(segments.first());
        let start = first.map_or(log.state.end, |first| first.base);
        Replay { segments, start, replayed: State::empty_at(start) }
    }

    pub(super) fn run(&mut self, folder: &Folder, generation: u64) -> Result<(), LogError> {
        let begun = self.segments.partition_point(|segment| segment.base <= self.start);
        self.replayed.attach(&folder.memory);
        self.replayed.start_segment();
        self.replayed.producers = replay_producers(folder, &self.segments[..begun], self.start)?;
        replay(folder, generation, &self.segments, &mut self.replayed)
    }

    pub(super) fn finish(mut self, log: &mut Log) -> Result<(), LogError> {
        let (folder, state) = (&log.folder, &mut log.state);
        // These are the few batches that were appended meanwhile, and are in the page cache.
        replay(folder, folder.generation(), &state.segments, &mut self.replayed)?;
        let mut aborted = state.aborted.clone();
        aborted.truncate(self.start);
        aborted.extend(self.replayed.aborted.iter());
        self.replayed.aborted.check_readable()?;
        self.replayed.producers.check_readable()?;
        (state.producers, state.aborted) = (self.replayed.producers, aborted);
        let mut outdated = folder.replaced.lock();
        for segment in state.segments.iter_mut().filter(|segment| segment.base > self.start) {
            // The scrubber finds these missing, and has them rebuilt.
            segment.snapshot = Snapshot::Saved;
            outdated.insert(Name::Producers(segment.base));
        }
        outdated.extend(log.replay_from.take().map(Name::Replay));
        folder.request_checkpoint();
        Ok(())
    }
}

impl Log {
    /// Fails with an error that is worth retrying while the log's producers may lack batches. A retry
    /// of such a batch would be stored twice.
    pub fn check_producer_state_complete(&self) -> Result<(), LogError> {
        self.replay_from.map_or(Ok(()), |offset| Err(unknown_producers(&self.folder, offset)))
    }

    /// Durably notes that the producers and transactions from `from` on lack some batches.
    pub(crate) fn require_replay(&mut self, from: Offset) -> Result<(), LogError> {
        if self.replay_from.is_some_and(|earlier| earlier <= from) {
            return Ok(());
        }
        self.folder.create(&self.folder.path(Name::Replay(from)))?;
        self.folder.sync_dir()?;
        match self.replay_from.replace(from) {
            Some(later) => self.folder.remove(Name::Replay(later)),
            None => Ok(()),
        }
    }
}

fn replay(
    folder: &Folder,
    generation: u64,
    segments: &[Segment],
    replayed: &mut State,
) -> Result<(), LogError> {
    let from = replayed.end;
    for segment in segments.iter().filter(|segment| segment.end() > from) {
        let mut cursor = Cursor::seek(folder, segment, from)?;
        while let Some((header, batch)) = cursor.next_batch()? {
            if folder.generation() != generation {
                return Err(LogError::Stale);
            }
            replayed.record(&header, TransactionMarker::read(&header, batch), None);
        }
    }
    Ok(())
}

/// Writes the snapshot of the last of `segments`.
pub(super) fn rebuild_snapshot(folder: &Folder, segments: &[Segment]) -> Result<(), LogError> {
    let base = segments.last().expect("a snapshot belongs to a segment").base;
    let path = folder.path(Name::Producers(base));
    // Compaction and repairs leave some segments without one.
    if folder.size_if_present(&path)?.is_some() {
        tracing::warn!(?path, "rebuilding a damaged producer snapshot");
    }
    match replay_producers(folder, segments, base)?.snapshot_file() {
        Some(snapshot) => snapshot.store(folder, &path),
        None => folder.remove(Name::Producers(base)),
    }
}
