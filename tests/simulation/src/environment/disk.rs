//! A broker's volume: a [`MemoryDisk`] that takes time, and whose process can die between two writes.

use std::io;
use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::Duration;

use millrace_disk::{Disk, DiskSpace, FsyncOutcome, MemoryDisk};
use millrace_ids::Moment;
use millrace_log::SpillFile;
use parking_lot::Mutex;

use super::executor::{Thread, block_for, now};
use crate::random;

pub(crate) const DATA_DIRECTORY: &str = "/data";
pub(crate) const CAPACITY_BYTES: u64 = 64 << 20;

#[derive(Debug)]
pub(crate) struct Device {
    pub(crate) files: MemoryDisk,
    pub(crate) behaviour: Mutex<Behaviour>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Behaviour {
    pub(crate) max_fsync_ms: u64,
    /// While the disk crawls, each fsync takes this much longer.
    pub(crate) crawl: Duration,
    /// No write and no fsync completes before this moment.
    pub(crate) hung_until: Option<Moment>,
    /// The last fault that makes the disk return errors ends at this moment.
    pub(crate) failing_until: Option<Moment>,
    /// The process dies once it has made this many more changes.
    pub(crate) changes_until_death: Option<usize>,
}

impl Device {
    pub(crate) fn new(files: MemoryDisk, max_fsync_ms: u64) -> Arc<Device> {
        files.set_capacity(CAPACITY_BYTES);
        let behaviour = Mutex::new(Behaviour { max_fsync_ms, ..Behaviour::default() });
        Arc::new(Device { files, behaviour })
    }

    /// Lets other programs' files take all space but `free_bytes`.
    pub(crate) fn fill_up_to(&self, free_bytes: u64) {
        self.files.set_foreign_bytes(0);
        let space = self.files.space(Path::new(DATA_DIRECTORY)).expect("measuring never fails");
        self.files.set_foreign_bytes(space.free_bytes.saturating_sub(free_bytes));
    }
}

/// One process's access to a device. A process that has ended changes nothing, not even in its destructors.
#[derive(Debug)]
pub(crate) struct Mount {
    pub(crate) device: Weak<Device>,
    pub(crate) process: Thread,
}

impl Mount {
    fn device(&self) -> io::Result<Arc<Device>> {
        let device = self.device.upgrade().filter(|_| self.process.is_alive());
        device.ok_or_else(|| io::Error::other("the process has ended"))
    }

    fn begin_change(&self) -> io::Result<Arc<Device>> {
        let device = self.device()?;
        let mut behaviour = device.behaviour.lock();
        match behaviour.changes_until_death {
            Some(0) => self.process.end(),
            Some(changes) => behaviour.changes_until_death = Some(changes - 1),
            None => {}
        }
        if let Some(until) = behaviour.hung_until.filter(|&until| now() < until) {
            block_for(self.process, until.since(now()));
        }
        self.device()
    }

    fn begin_fsync(&self) -> io::Result<Arc<Device>> {
        let device = self.begin_change()?;
        let Behaviour { max_fsync_ms, crawl, .. } = *device.behaviour.lock();
        block_for(self.process, random::millis(0..max_fsync_ms) + crawl);
        Ok(device)
    }
}

impl Disk for Mount {
    fn create(&self, path: &Path) -> io::Result<()> {
        self.begin_change()?.files.create(path)
    }

    fn write(&self, path: &Path, position: u64, bytes: &[u8]) -> io::Result<()> {
        self.begin_change()?.files.write(path, position, bytes)
    }

    fn read(&self, path: &Path, position: u64, size_bytes: usize) -> io::Result<Vec<u8>> {
        self.device()?.files.read(path, position, size_bytes)
    }

    fn size_bytes(&self, path: &Path) -> io::Result<u64> {
        self.device()?.files.size_bytes(path)
    }

    fn resize(&self, path: &Path, size_bytes: u64) -> io::Result<()> {
        self.begin_change()?.files.resize(path, size_bytes)
    }

    fn fsync(&self, path: &Path) -> io::Result<FsyncOutcome> {
        self.begin_fsync()?.files.fsync(path)
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.begin_change()?.files.rename(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.begin_change()?.files.remove(path)
    }

    fn create_dir(&self, dir: &Path) -> io::Result<()> {
        self.begin_change()?.files.create_dir(dir)
    }

    fn is_dir(&self, path: &Path) -> bool {
        self.device().is_ok_and(|device| device.files.is_dir(path))
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<String>> {
        self.device()?.files.list(dir)
    }

    fn fsync_dir(&self, dir: &Path) -> io::Result<()> {
        self.begin_fsync()?.files.fsync_dir(dir)
    }

    fn remove_dir(&self, dir: &Path) -> io::Result<()> {
        self.begin_change()?.files.remove_dir(dir)
    }

    fn remove_empty_dir(&self, dir: &Path) -> io::Result<()> {
        self.begin_change()?.files.remove_empty_dir(dir)
    }

    fn space(&self, dir: &Path) -> io::Result<DiskSpace> {
        self.device()?.files.space(dir)
    }

    fn allocate(&self, path: &Path, position: u64, size_bytes: u64) -> io::Result<()> {
        self.begin_change()?.files.allocate(path, position, size_bytes)
    }
}

/// The nameless file to which a process spills producer state.
#[derive(Debug, Default)]
pub(crate) struct MemorySpillFile(Mutex<Vec<u8>>);

impl SpillFile for MemorySpillFile {
    fn write(&self, position: u64, bytes: &[u8]) -> io::Result<()> {
        let mut content = self.0.lock();
        let range = position as usize..position as usize + bytes.len();
        let size_bytes = content.len().max(range.end);
        content.resize(size_bytes, 0);
        content[range].copy_from_slice(bytes);
        Ok(())
    }

    fn read(&self, position: u64, size_bytes: usize) -> io::Result<Vec<u8>> {
        let range = position as usize..position as usize + size_bytes;
        Ok(self.0.lock().get(range).ok_or(io::ErrorKind::UnexpectedEof)?.to_vec())
    }

    fn truncate(&self, size_bytes: u64) -> io::Result<()> {
        self.0.lock().truncate(size_bytes as usize);
        Ok(())
    }
}
