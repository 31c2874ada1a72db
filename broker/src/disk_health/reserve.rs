//! A file that holds a little space, for the writes that free more when no block is left.
//!
//! Records stop well before the volume is full, so only foreign files can take its last block. The
//! file's content means nothing and release 0.1 ignores it, so it needs no format level.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::OnceLock;

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;

const FILE: &str = "reserve";
const MAX_BYTES: u64 = 4 << 20;
/// Whatever fills the volume may take what is released, so it is not released all at once.
const RELEASE_BYTES: u64 = MAX_BYTES / 16;
/// The first block is never released. The probes of the volume's latency overwrite it.
const PROBE_BYTES: usize = 4096;

/// The file stays open, so that using it needs no free descriptor. All methods block.
#[derive(Debug, Default)]
pub(crate) struct Reserve(OnceLock<File>);

impl Reserve {
    pub(super) fn open(&self, data_dir: &Path) -> io::Result<()> {
        if self.0.get().is_none() {
            let mut options = File::options();
            let file =
                options.write(true).create(true).truncate(false).open(data_dir.join(FILE))?;
            _ = self.0.set(file);
        }
        Ok(())
    }

    pub(super) fn probe(&self) -> io::Result<()> {
        let file = self.0.get().ok_or(io::ErrorKind::NotFound)?;
        file.write_all_at(&[0; PROBE_BYTES], 0)?;
        file.sync_data()
    }

    pub(crate) fn size_bytes(&self) -> u64 {
        self.0.get().and_then(|file| file.metadata().ok()).map_or(0, |metadata| metadata.len())
    }

    /// Returns whether there was anything to release.
    pub(super) fn release(&self) -> bool {
        let size_bytes = self.size_bytes();
        let left_bytes = size_bytes.saturating_sub(RELEASE_BYTES).max(PROBE_BYTES as u64);
        left_bytes < size_bytes && self.0.get().is_some_and(|file| file.set_len(left_bytes).is_ok())
    }

    /// Grows the file to its full size, if that leaves at least as much free.
    pub(crate) fn replenish(&self, total_bytes: u64, free_bytes: u64) -> io::Result<()> {
        let (size_bytes, wanted_bytes) = (self.size_bytes(), (total_bytes / 64).min(MAX_BYTES));
        let missing_bytes = wanted_bytes.saturating_sub(size_bytes);
        let Some(file) = self.0.get() else { return Ok(()) };
        if missing_bytes == 0 || free_bytes < missing_bytes + wanted_bytes {
            return Ok(());
        }
        match fallocate(file, FallocateFlags::empty(), size_bytes, missing_bytes) {
            Err(Errno::OPNOTSUPP) => {
                file.write_all_at(&vec![0; missing_bytes as usize], size_bytes)
            }
            allocated => Ok(allocated?),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reserve_is_released_in_parts_and_returns_only_when_there_is_space() {
        let (dir, reserve) = (tempfile::tempdir().unwrap(), Reserve::default());
        reserve.open(dir.path()).unwrap();
        reserve.replenish(1 << 40, 1 << 39).unwrap();
        assert_eq!(reserve.size_bytes(), MAX_BYTES);
        assert_eq!(std::iter::repeat_with(|| reserve.release()).take_while(|&it| it).count(), 16);
        reserve.replenish(1 << 40, MAX_BYTES).unwrap();
        assert_eq!(reserve.size_bytes(), PROBE_BYTES as u64);
    }
}
