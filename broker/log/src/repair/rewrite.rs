//! Writing a new version of a segment, for a repair that cannot be made in the existing file.

use std::path::PathBuf;
use std::sync::Arc;

use millrace_disk::FsyncOutcome;
use millrace_ids::LeaderEpoch;
use millrace_kafka_wire::batch::BatchHeader;

use crate::crc_mask::mask_batches;
use crate::directory::LogDirectory;
use crate::error::LogError;
use crate::file_name::FileName;
use crate::flush::read_back;
use crate::producers::Producers;
use crate::replay::record;
use crate::segment::Segment;

const WRITE_BYTES: usize = 256 << 10;
/// The rewrite calls fsync after this many bytes, because other fsyncs on the volume may have to
/// wait for them.
const FSYNC_INTERVAL_BYTES: u64 = 32 << 20;

#[derive(Debug)]
pub(super) struct Rewrite {
    directory: Arc<LogDirectory>,
    path: PathBuf,
    /// This describes the batches that have been pushed so far.
    pub(super) segment: Segment,
    /// This is the producer state after the last batch.
    pub(super) producers: Producers,
    /// This is the leader epoch of the last batch, which decides whether the next batch is masked.
    last_epoch: Option<LeaderEpoch>,
    /// These bytes are the end of the segment, and are not in the file yet.
    unwritten: Vec<u8>,
    /// The file had this size at its last fsync.
    fsynced_bytes: u64,
    /// This is cleared once an fsync is unverified. The file must then be read back.
    is_confirmed: bool,
}

impl Rewrite {
    /// Creates the file for the empty `segment`. `producers` and `last_epoch` describe the log
    /// before that segment.
    pub(super) fn create(
        directory: Arc<LogDirectory>,
        segment: Segment,
        producers: Producers,
        last_epoch: Option<LeaderEpoch>,
    ) -> Result<Rewrite, LogError> {
        let path = directory.path(FileName::Segment(segment.id()));
        directory.create(&path)?;
        directory.resize(&path, 0)?;
        Ok(Rewrite {
            directory,
            path,
            segment,
            producers,
            last_epoch,
            unwritten: Vec::new(),
            fsynced_bytes: 0,
            is_confirmed: true,
        })
    }

    /// Appends a verified batch, which must follow the previous one.
    pub(super) fn push(&mut self, batch: &[u8]) -> Result<(), LogError> {
        let header = BatchHeader::parse(batch).expect("the batch has been checked");
        self.unwritten.extend_from_slice(&mask_batches(
            batch,
            self.segment.end_offset(),
            self.last_epoch,
        ));
        self.last_epoch = Some(header.leader_epoch);
        self.segment.record(&header, None);
        record(&mut self.producers, &header, batch);
        if self.unwritten.len() >= WRITE_BYTES {
            self.write()?;
        }
        if self.segment.size_bytes() - self.fsynced_bytes >= FSYNC_INTERVAL_BYTES {
            self.fsync()?;
        }
        Ok(())
    }

    /// Makes the file and its index durable.
    pub(super) fn complete(&mut self) -> Result<(), LogError> {
        self.fsync()?;
        let directory = &self.directory;
        let segment = &mut self.segment;
        let id = segment.id();
        if segment.index.count() > 0 {
            segment.index.write(directory, id)?;
            directory.fsync(&directory.path(FileName::Index(id)))?;
            segment.index.release(segment.tail.end_offset);
        }
        if !self.is_confirmed {
            read_back(directory, segment, segment.base_offset)?;
        }
        directory.fsync_dir()
    }

    /// Removes the new files. If that fails, the next [`Log::open`](crate::Log::open) removes them.
    pub(super) fn discard(self) {
        self.directory.remove_unused_segment(self.segment.id());
    }

    fn write(&mut self) -> Result<(), LogError> {
        let position = self.segment.size_bytes() - self.unwritten.len() as u64;
        self.directory.write(&self.path, position, &self.unwritten)?;
        self.unwritten.clear();
        Ok(())
    }

    fn fsync(&mut self) -> Result<(), LogError> {
        self.write()?;
        self.is_confirmed &= self.directory.fsync(&self.path)? == FsyncOutcome::Confirmed;
        self.fsynced_bytes = self.segment.size_bytes();
        Ok(())
    }
}
