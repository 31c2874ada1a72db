//! The scratch file for the producer state that does not fit in memory.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use millrace_log::SpillFile;
use parking_lot::Mutex;

/// The file is created at the first write and unlinked at once, so nothing of it outlives the process.
/// It stays open, so a lack of descriptors cannot keep it from being read.
#[derive(Debug)]
pub(super) struct UnlinkedFile {
    path: Mutex<PathBuf>,
    file: OnceLock<File>,
}

impl UnlinkedFile {
    pub(super) fn in_directory(directory: &Path) -> UnlinkedFile {
        UnlinkedFile { path: Mutex::new(directory.join("spill")), file: OnceLock::new() }
    }

    fn file(&self) -> io::Result<&File> {
        if let Some(file) = self.file.get() {
            return Ok(file);
        }
        // One thread at a time uses the name.
        let path = self.path.lock();
        let file =
            File::options().read(true).write(true).create(true).truncate(true).open(&*path)?;
        fs::remove_file(&*path)?;
        Ok(self.file.get_or_init(|| file))
    }
}

impl SpillFile for UnlinkedFile {
    fn write(&self, position: u64, bytes: &[u8]) -> io::Result<()> {
        self.file()?.write_all_at(bytes, position)
    }

    fn read(&self, position: u64, size_bytes: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; size_bytes];
        self.file()?.read_exact_at(&mut bytes, position)?;
        Ok(bytes)
    }

    fn truncate(&self, size_bytes: u64) -> io::Result<()> {
        self.file()?.set_len(size_bytes)
    }
}
