//! The purged offset, below which a log may lack tombstones and transaction markers. It is stored
//! as the name of an empty `.purged` file.
//!
//! A replica that holds older records and ends below this offset cannot catch up from this log,
//! because it might never learn that those records were deleted or aborted.

use std::collections::BTreeSet;
use std::io::ErrorKind;

use millrace_ids::Offset;

use crate::error::LogError;
use crate::file_name::FileName;
use crate::log::{Log, PurgedOffset};

impl PurgedOffset {
    /// Returns the highest offset that such a file states, or 0 if there is no file.
    pub(crate) fn load(names: &BTreeSet<FileName>) -> PurgedOffset {
        let offsets = names.iter().filter_map(|name| match name {
            FileName::Purged(offset) => Some(*offset),
            _ => None,
        });
        let stored = offsets.max().unwrap_or_default();
        PurgedOffset { current: stored, stored }
    }
}

impl Log {
    /// Returns the offset below which the log may lack tombstones and transaction markers. It
    /// exceeds the log end offset while the log is an unfinished copy of such a log.
    pub fn purged_offset(&self) -> Offset {
        self.purged.current
    }

    /// Returns an offset such that the log holds no record that a tombstone below it has deleted.
    pub fn applied_tombstones_offset(&self) -> Offset {
        self.durable_compacted_offset().max(self.purged.current)
    }

    /// Changes the purged offset, and requests the checkpoint that makes the change durable.
    ///
    /// The offset applies even if its file cannot be written, because a full volume must not stop
    /// the replica. The next call or compaction pass tries again.
    pub fn set_purged_offset(&mut self, offset: Offset) {
        self.purged.current = offset;
        if offset == self.purged.stored {
            return;
        }
        match self.store_purged_offset(offset) {
            Ok(()) => self.directory.request_checkpoint(),
            Err(error) => tracing::debug!(%error, "the purged offset cannot be stored yet"),
        }
    }

    /// Raises the purged offset for a pass that may remove tombstones below `offset`. The change is
    /// durable after the next fsync of the directory. After an error the offset is unchanged.
    pub(crate) fn raise_purged_offset(&mut self, offset: Offset) -> Result<(), LogError> {
        let offset = offset.max(self.purged.current);
        if offset != self.purged.stored {
            self.store_purged_offset(offset)?;
        }
        self.purged.current = offset;
        Ok(())
    }

    fn store_purged_offset(&mut self, offset: Offset) -> Result<(), LogError> {
        let directory = &self.directory;
        directory.check_writable()?;
        let from = directory.path(FileName::Purged(self.purged.stored));
        let to = directory.path(FileName::Purged(offset));
        match directory.disk.rename(&from, &to) {
            Ok(()) => {}
            Err(error) if error.kind() == ErrorKind::NotFound => {
                directory.create_dir()?;
                directory.create(&to)?;
            }
            Err(error) => return Err(LogError::write("replace", &to, error)),
        }
        self.purged.stored = offset;
        Ok(())
    }
}
