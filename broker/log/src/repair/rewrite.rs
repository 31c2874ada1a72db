//! Writing a segment anew under the next version, when a repair does not fit into its file.

use std::path::PathBuf;
use std::sync::Arc;

use millrace_disk::FsyncOutcome;
use millrace_ids::LeaderEpoch;
use millrace_kafka_wire::batch::BatchHeader;

use crate::error::LogError;
use crate::folder::{Folder, Name};
use crate::producers::Producers;
use crate::replay::record;
use crate::segment::Segment;
use crate::sync::read_back;
use crate::turns::masked;

const WRITE_BYTES: usize = 256 << 10;
/// Other syncs on the volume may have to wait for this much.
const SYNC_BYTES: u64 = 32 << 20;

#[derive(Debug)]
pub(super) struct Rewrite {
    folder: Arc<Folder>,
    path: PathBuf,
    pub(super) segment: Segment,
    /// As they are after the last batch.
    pub(super) producers: Producers,
    last_epoch: Option<LeaderEpoch>,
    unwritten: Vec<u8>,
    synced_bytes: u64,
    is_watched: bool,
}

impl Rewrite {
    /// `segment` is empty, and the other arguments describe the log before it.
    pub(super) fn create(
        folder: Arc<Folder>,
        segment: Segment,
        producers: Producers,
        last_epoch: Option<LeaderEpoch>,
    ) -> Result<Rewrite, LogError> {
        let path = folder.path(Name::Segment(segment.id()));
        folder.create(&path)?;
        folder.resize(&path, 0)?;
        Ok(Rewrite {
            folder,
            path,
            segment,
            producers,
            last_epoch,
            unwritten: Vec::new(),
            synced_bytes: 0,
            is_watched: true,
        })
    }

    /// Adds a sound batch that follows the last.
    pub(super) fn push(&mut self, batch: &[u8]) -> Result<(), LogError> {
        let header = BatchHeader::parse(batch).expect("the batch has been checked");
        self.unwritten.extend_from_slice(&masked(batch, self.segment.end(), self.last_epoch));
        self.last_epoch = Some(header.leader_epoch);
        self.segment.record(&header, None);
        record(&mut self.producers, &header, batch);
        if self.unwritten.len() >= WRITE_BYTES {
            self.write()?;
        }
        if self.segment.size_bytes() - self.synced_bytes >= SYNC_BYTES {
            self.sync()?;
        }
        Ok(())
    }

    /// Makes the file and its index durable.
    pub(super) fn complete(&mut self) -> Result<(), LogError> {
        self.sync()?;
        let (folder, segment) = (&self.folder, &mut self.segment);
        let id = segment.id();
        if segment.index.count() > 0 {
            segment.index.write(folder, id)?;
            folder.sync(&folder.path(Name::Index(id)))?;
            segment.index.release(segment.tail.end);
        }
        if !self.is_watched {
            read_back(folder, segment, segment.base)?;
        }
        folder.sync_dir()
    }

    /// A file that stays is removed when the log is next opened.
    pub(super) fn discard(self) {
        _ = self.folder.remove(Name::Segment(self.segment.id()));
        _ = self.folder.remove(Name::Index(self.segment.id()));
    }

    fn write(&mut self) -> Result<(), LogError> {
        let position = self.segment.size_bytes() - self.unwritten.len() as u64;
        self.folder.write(&self.path, position, &self.unwritten)?;
        self.unwritten.clear();
        Ok(())
    }

    fn sync(&mut self) -> Result<(), LogError> {
        self.write()?;
        self.is_watched &= self.folder.sync(&self.path)? == FsyncOutcome::Confirmed;
        self.synced_bytes = self.segment.size_bytes();
        Ok(())
    }
}
