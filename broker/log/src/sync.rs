//! Making records durable, and checkpoints.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use millrace_disk::FsyncOutcome;
use millrace_ids::Offset;

use crate::cursor::Cursor;
use crate::error::LogError;
use crate::flipped_bit::undo_flipped_bit;
use crate::floor_file;
use crate::folder::{Folder, Name};
use crate::index::Index;
use crate::isolation::SuspectFile;
use crate::log::Log;
use crate::producers::StateFile;
use crate::segment::{Mark, Segment, Snapshot};
use crate::state::{Extent, State};

/// How much recovery may have to read before a checkpoint is wanted.
const MAX_UNCHECKED_BYTES: u64 = 256 << 20;

/// How much a sync makes durable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FlushDepth {
    /// Every record, in as few syncs as will do: usually one.
    Records,
    /// Indexes, epochs and producers too, so that [`Log::open`] scans nothing.
    Checkpoint,
}

/// A sync, to be run outside the log's lock. Dropping it unrun is harmless.
#[derive(Debug)]
#[must_use]
pub struct FlushJob {
    folder: Arc<Folder>,
    generation: u64,
    extent: Extent,
    /// Those with something to write or to sync, in order.
    segments: Vec<Segment>,
    checkpoint: Option<StateFile>,
    damaged_indexes: BTreeSet<Offset>,
    replaced: BTreeSet<Name>,
    /// How many checkpoints had been requested when this was planned.
    requests: u64,
}

/// The outcome of a [`FlushJob`], for [`Log::finish_flush`].
#[derive(Debug)]
#[must_use]
pub struct FlushOutcome {
    generation: u64,
    end: Offset,
}

/// What a power cut would leave. Jobs keep it up to date themselves, so it holds whatever becomes of
/// their outcomes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Durable {
    /// The end of the synced records.
    pub(crate) end: Offset,
    /// The last segment whose name is synced.
    last_segment: Option<Offset>,
    has_folder: bool,
    /// The last sync found a file unwatched. That also casts doubt on what was appended between
    /// its planning and its running, which it did not read back.
    unwatched: bool,
    pub(crate) checkpoint: Extent,
    /// No file is left of the segments below this.
    pub(crate) removed_below: Offset,
    /// How many checkpoints were requested although the extent had not changed.
    requests: u64,
    /// How many of those requests a checkpoint has met.
    met_requests: u64,
}

impl Durable {
    pub(crate) fn at(checkpoint: Extent) -> Durable {
        Durable {
            end: checkpoint.end,
            last_segment: checkpoint.last_segment,
            has_folder: true,
            unwatched: false,
            checkpoint,
            removed_below: checkpoint.start,
            requests: 0,
            met_requests: 0,
        }
    }

    pub(crate) fn is_checkpoint_requested(&self) -> bool {
        self.requests > self.met_requests
    }
}

impl Folder {
    /// The checkpoint is corrupt or outdated, whatever its extent.
    pub(crate) fn request_checkpoint(&self) {
        self.durable.lock().requests += 1;
    }

    /// Syncs a segment outside a [`FlushJob`], which must still learn that the file was unwatched.
    pub(crate) fn sync_beside_log(&self, path: &Path) -> Result<(), LogError> {
        let write_back = self.sync(path)?;
        self.durable.lock().unwatched |= write_back == FsyncOutcome::Unverified;
        Ok(())
    }

    /// An index is rebuilt from the batches, so it waits for their repair.
    fn indexes_to_rebuild(&self, state: &State) -> BTreeSet<Offset> {
        let mut damaged = self.damaged_indexes.lock().clone();
        damaged.retain(|&base| {
            let segment = state.segment_at(base).map(|at| &state.segments[at]);
            segment.is_none_or(|segment| self.corruption.of(segment.id()).is_none())
        });
        damaged
    }
}

impl Log {
    /// The end of the records that are known to survive a power cut.
    pub fn flushed_offset(&self) -> Offset {
        self.synced
    }

    /// Whether a segment has rolled, records were deleted or compacted, recovery would be slow, or an
    /// index needs repair. Until the checkpoint is made, each rolled segment holds a little more memory.
    pub fn wants_checkpoint(&self) -> bool {
        let (now, durable) = (self.state.extent(), *self.folder.durable.lock());
        let checked = durable.checkpoint;
        let same_segment = now.last_segment == checked.last_segment;
        !same_segment && self.state.segments.len() > 1
            || (now.floor, now.compacted, now.rewrites)
                != (checked.floor, checked.compacted, checked.rewrites)
            || now.bytes_since(checked) >= MAX_UNCHECKED_BYTES
            || durable.is_checkpoint_requested()
            || !self.folder.indexes_to_rebuild(&self.state).is_empty()
    }

    /// How much of the last segment [`Log::open`] would have to scan.
    pub fn bytes_since_checkpoint(&self) -> u64 {
        self.state.extent().bytes_since(self.folder.durable.lock().checkpoint)
    }

    /// Plans to sync all that has been appended so far; `None` if there is nothing to do.
    pub fn plan_flush(&self, depth: FlushDepth) -> Option<FlushJob> {
        let durable = *self.folder.durable.lock();
        let unchecked = self.state.extent() != durable.checkpoint
            || durable.is_checkpoint_requested()
            || !self.folder.indexes_to_rebuild(&self.state).is_empty();
        // Recovery could not get past unsynced segments that retention has given up.
        let cut_off = durable.end < self.state.start;
        if unchecked && (depth == FlushDepth::Checkpoint || cut_off) {
            return Some(FlushJob::checkpoint(&self.folder, &self.state));
        }
        (self.synced < self.state.end).then(|| FlushJob::records(&self.folder, &self.state))
    }

    pub fn finish_flush(&mut self, synced: FlushOutcome) {
        if synced.generation == self.folder.generation() {
            self.synced = self.synced.max(synced.end);
        }
        self.release_saved();
    }

    /// Frees the index entries and snapshots that the last checkpoint wrote.
    pub(crate) fn release_saved(&mut self) {
        let checkpoint = self.folder.durable.lock().checkpoint;
        let saved = |segment: &&mut Segment| Some(segment.base) <= checkpoint.last_segment;
        for segment in self.state.segments.iter_mut().take_while(saved) {
            segment.index.release(checkpoint.end);
            if let Snapshot::Unsaved(_) = segment.snapshot {
                segment.snapshot = Snapshot::Saved;
            }
        }
    }
}

impl FlushJob {
    fn records(folder: &Arc<Folder>, state: &State) -> FlushJob {
        let first = state.segment_after(folder.durable.lock().end);
        FlushJob {
            folder: folder.clone(),
            generation: folder.generation(),
            extent: state.extent(),
            segments: state.segments[first..].to_vec(),
            checkpoint: None,
            damaged_indexes: BTreeSet::new(),
            replaced: BTreeSet::new(),
            requests: 0,
        }
    }

    pub(crate) fn checkpoint(folder: &Arc<Folder>, state: &State) -> FlushJob {
        let Durable { checkpoint: checked, requests, .. } = *folder.durable.lock();
        let damaged_indexes = folder.indexes_to_rebuild(state);
        let involved = |segment: &&Segment| {
            segment.end() > checked.end
                || Some(segment.base) > checked.last_segment
                || damaged_indexes.contains(&segment.base)
        };
        FlushJob {
            folder: folder.clone(),
            generation: folder.generation(),
            extent: state.extent(),
            segments: state.segments.iter().filter(involved).cloned().collect(),
            checkpoint: Some(state.encode()),
            damaged_indexes,
            replaced: folder.replaced.lock().clone(),
            requests,
        }
    }

    /// Blocks on the disk. After a failed sync the log refuses every change, later syncs included.
    pub fn run(self) -> Result<FlushOutcome, LogError> {
        self.execute()?;
        Ok(FlushOutcome { generation: self.generation, end: self.extent.end })
    }

    pub(crate) fn execute(&self) -> Result<(), LogError> {
        let folder = &self.folder;
        folder.check_writable()?;
        let durable = *folder.durable.lock();
        self.sync_records(durable)?;
        let mut new_names = self.extent.last_segment > durable.last_segment;
        if self.checkpoint.is_some() {
            for segment in &self.segments {
                new_names |= self.save_index(segment)? | self.save_snapshot(segment)?;
            }
        }
        if new_names {
            folder.sync_dir()?;
        }
        if !durable.has_folder {
            folder.sync_parents()?;
        }
        if let Some(checkpoint) = &self.checkpoint {
            store_checkpoint(folder, checkpoint)?;
            self.save_floor(durable.checkpoint)?;
            let mut durable = folder.durable.lock();
            (durable.checkpoint, durable.met_requests) = (self.extent, self.requests);
            drop(durable);
            folder.damaged_indexes.lock().retain(|base| !self.damaged_indexes.contains(base));
        }
        let mut durable = folder.durable.lock();
        (durable.end, durable.last_segment) = (self.extent.end, self.extent.last_segment);
        durable.has_folder = true;
        drop(durable);
        // These removals need no sync, and no second try: recovery repeats any that did not last.
        folder.replaced.lock().retain(|name| !self.replaced.contains(name));
        self.replaced.iter().for_each(|name| _ = folder.remove(*name));
        Ok(())
    }

    fn sync_records(&self, durable: Durable) -> Result<(), LogError> {
        let folder = &self.folder;
        let mut any_unwatched = false;
        for segment in self.segments.iter().filter(|segment| segment.end() > durable.end) {
            let path = folder.path(Name::Segment(segment.id()));
            let unwatched = folder.sync(&path)? == FsyncOutcome::Unverified;
            any_unwatched |= unwatched;
            // Noted at once, since the disk will not say so again if this job stops short.
            folder.durable.lock().unwatched |= unwatched;
            if unwatched || durable.unwatched {
                read_back_appended(folder, segment, durable.end)
                    .map_err(|error| if error.is_fatal() { folder.fail(error) } else { error })?;
            }
        }
        if self.extent.end > durable.end {
            folder.durable.lock().unwatched = any_unwatched;
        }
        Ok(())
    }

    /// A volume that is too full for the file must still free space, so the next checkpoint tries
    /// again. Only DeleteRecords waits for a sync: retention would repeat what it did.
    fn save_floor(&self, before: Extent) -> Result<(), LogError> {
        let stored = floor_file::store(&self.folder, self.extent.floor.max(self.extent.start));
        if stored.is_ok() && self.extent.floor != before.floor {
            self.folder.sync_dir()?;
        }
        Ok(())
    }

    /// Returns whether there is a file.
    fn save_index(&self, segment: &Segment) -> Result<bool, LogError> {
        if segment.index.count() == 0 {
            return Ok(false);
        }
        let path = self.folder.path(Name::Index(segment.id()));
        let mut rebuilt = None;
        if self.damaged_indexes.contains(&segment.base) {
            tracing::warn!(?path, "rebuilding a damaged index");
            rebuilt = rebuild_index(&self.folder, segment)?;
        }
        rebuilt.as_ref().unwrap_or(&segment.index).write(&self.folder, segment.id())?;
        // A lost entry fails its checksum and is rebuilt, so it needs no reading back.
        self.folder.sync(&path)?;
        Ok(true)
    }

    /// Returns whether a file was written.
    fn save_snapshot(&self, segment: &Segment) -> Result<bool, LogError> {
        let Snapshot::Unsaved(file) = &segment.snapshot else { return Ok(false) };
        file.store(&self.folder, &self.folder.path(Name::Producers(segment.base)))?;
        Ok(true)
    }
}

/// Replaces the checkpoint atomically. All that it names must be durable already.
pub(crate) fn store_checkpoint(folder: &Folder, checkpoint: &StateFile) -> Result<(), LogError> {
    let (next, path) = (folder.path(Name::NextCheckpoint), folder.path(Name::Checkpoint));
    checkpoint.store(folder, &next)?;
    folder.disk.rename(&next, &path).map_err(|error| LogError::write("replace", &path, error))?;
    folder.sync_dir()
}

pub(crate) fn read_back(folder: &Folder, segment: &Segment, from: Offset) -> Result<(), LogError> {
    let mut cursor = Cursor::seek(folder, segment, from)?;
    while cursor.next_batch()?.is_some() {}
    Ok(())
}

/// Fails if a write has not reached the device. Other corruption is left to be repaired.
fn read_back_appended(folder: &Folder, segment: &Segment, from: Offset) -> Result<(), LogError> {
    let (mark, _) = segment.index.search(folder, segment.id(), |mark| mark.end <= from);
    let mut cursor = Cursor::new(folder, segment, mark);
    loop {
        cursor.skip_corrupt_ranges();
        match cursor.next_batch() {
            Ok(Some(_)) => continue,
            Ok(None) => return Ok(()),
            Err(LogError::CorruptRange { .. }) => {}
            Err(error) => return Err(error),
        }
        let (file, start) = (SuspectFile::of(folder, segment)?, cursor.mark());
        let next = file.next_batch(start, |header| header.end_offset() <= segment.end())?;
        let end = next.map_or(segment.tail, |next| next.mark_after(start));
        let stored = file.read(start.position, (end.position - start.position) as usize)?;
        let is_flipped =
            stored.is_some_and(|it| !undo_flipped_bit(&it, start.end, None).is_empty());
        let is_unwritten = file.size_bytes() < end.position
            || (!is_flipped && file.looks_unwritten(start.position, end.position)?);
        if is_unwritten && end.end > from {
            let problem = format_args!("offset {} does not read back as written", start.end);
            return Err(LogError::corrupt(&folder.path(Name::Segment(segment.id())), problem));
        }
        cursor = Cursor::new(folder, segment, end);
    }
}

/// `None` if the batches are corrupt too.
fn rebuild_index(folder: &Folder, segment: &Segment) -> Result<Option<Index>, LogError> {
    let mut index = Index::default();
    let mut before = Mark::start(segment.base);
    let mut cursor = Cursor::new(folder, segment, before);
    loop {
        match cursor.next_batch() {
            Ok(Some(_)) => index.record(before, cursor.mark()),
            Ok(None) => return Ok(Some(index)),
            Err(LogError::CorruptRange { .. }) => return Ok(None),
            Err(error) => return Err(error),
        }
        before = cursor.mark();
    }
}
