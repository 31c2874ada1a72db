//! Real files, behind a bounded cache of descriptors.

use std::collections::{HashMap, VecDeque};
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use rustix::buffer::spare_capacity;
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::{Errno, pread, retry_on_intr};

use crate::{Disk, DiskFault, DiskSpace, FsyncOutcome};

const MAX_SHARDS: usize = 32;
/// Smaller shards would close files in use while others had room to spare.
const MIN_SHARD_FILES: usize = 128;
/// Another thread may take the descriptor that was freed, so one attempt is not enough.
const MAX_CLOSES_FOR_A_DESCRIPTOR: usize = 8;

/// The machine's file system.
///
/// Closing a file never waits for the device, dirty or not: the next fsync returns
/// [`FsyncOutcome::Unverified`] instead.
#[derive(Debug)]
pub struct FileDisk {
    shards: Box<[Mutex<Shard>]>,
}

#[derive(Debug, Default)]
struct Shard {
    max_files: usize,
    slots: HashMap<Arc<OsStr>, Slot>,
    /// The keys of `slots`, in the order of a second-chance eviction.
    queue: VecDeque<Arc<OsStr>>,
    /// Counts the times that a name stopped meaning its file.
    invalidations: u64,
}

#[derive(Debug)]
struct Slot {
    handle: Arc<Handle>,
    used: bool,
}

#[derive(Debug)]
struct Handle {
    file: File,
    /// Open since the file was empty or last fsynced, so sure to hear of a failed write-back.
    watching: AtomicBool,
}

impl FileDisk {
    /// Keeps at most `max_open_files` open, plus one for each call in progress.
    pub fn new(max_open_files: usize) -> FileDisk {
        let count = (max_open_files / MIN_SHARD_FILES).clamp(1, MAX_SHARDS);
        let max_files = (max_open_files / count).max(1);
        let shard = |_| Mutex::new(Shard { max_files, ..Shard::default() });
        FileDisk { shards: (0..count).map(shard).collect() }
    }

    /// How many files are being kept open.
    pub fn open_files(&self) -> usize {
        self.shards.iter().map(|shard| shard.lock().slots.len()).sum()
    }

    fn shard(&self, path: &Path) -> &Mutex<Shard> {
        let hash = crc_fast::crc32_iscsi(path.as_os_str().as_encoded_bytes());
        &self.shards[hash as usize % self.shards.len()]
    }

    /// Files are opened and closed outside the shard's lock: either may wait for the device.
    fn handle(&self, path: &Path, create: bool) -> io::Result<Arc<Handle>> {
        let shard = self.shard(path);
        let invalidations = {
            let mut shard = shard.lock();
            if let Some(slot) = shard.slots.get_mut(path.as_os_str()) {
                slot.used = true;
                return Ok(slot.handle.clone());
            }
            shard.invalidations
        };
        let file = self.with_descriptor(|| {
            File::options().read(true).write(true).create(create).truncate(false).open(path)
        })?;
        let watching = AtomicBool::new(create && file.metadata()?.len() == 0);
        let handle = Arc::new(Handle { file, watching });

        let mut shard = shard.lock();
        let keep = shard.invalidations == invalidations;
        if keep && !shard.slots.contains_key(path.as_os_str()) {
            let evicted = shard.insert(path, handle.clone());
            drop(shard);
            drop(evicted);
        }
        Ok(handle)
    }

    /// A file system that has turned read-only after an error can still be read.
    fn readable_handle(&self, path: &Path) -> io::Result<Arc<Handle>> {
        match self.handle(path, false) {
            Err(error) if error.kind() == io::ErrorKind::ReadOnlyFilesystem => {
                let file = self.with_descriptor(|| File::open(path))?;
                Ok(Arc::new(Handle { file, watching: AtomicBool::new(false) }))
            }
            handle => handle,
        }
    }

    /// Runs a call that opens something, and closes cached files while it finds no descriptor.
    fn with_descriptor<T>(&self, open: impl Fn() -> io::Result<T>) -> io::Result<T> {
        for _ in 0..MAX_CLOSES_FOR_A_DESCRIPTOR {
            match open() {
                Err(error) if DiskFault::classify(&error) == Some(DiskFault::OutOfDescriptors) => {
                    if !self.close_one() {
                        return Err(error);
                    }
                }
                outcome => return outcome,
            }
        }
        open()
    }

    fn close_one(&self) -> bool {
        let evicted = self.shards.iter().find_map(|shard| {
            let mut shard = shard.lock();
            (!shard.slots.is_empty()).then(|| shard.evict())
        });
        evicted.is_some()
    }

    /// Called after the name has changed, so that no racing open can bring the old file back.
    fn forget(&self, path: &Path) {
        let forgotten = self.shard(path).lock().forget(|name| name == path.as_os_str());
        drop(forgotten);
    }

    fn forget_dir(&self, dir: &Path) {
        let prefix = dir.join("");
        let prefix = prefix.as_os_str().as_encoded_bytes();
        for shard in &self.shards {
            let forgotten = shard.lock().forget(|name| name.as_encoded_bytes().starts_with(prefix));
            drop(forgotten);
        }
    }
}

impl Shard {
    fn insert(&mut self, path: &Path, handle: Arc<Handle>) -> Option<Slot> {
        let evicted = (self.slots.len() >= self.max_files).then(|| self.evict());
        let name: Arc<OsStr> = path.as_os_str().into();
        self.queue.push_back(name.clone());
        self.slots.insert(name, Slot { handle, used: false });
        evicted
    }

    fn evict(&mut self) -> Slot {
        loop {
            let name = self.queue.pop_front().expect("a full shard has a file");
            let slot = self.slots.get_mut(&name).expect("the queue names the slots");
            if !std::mem::take(&mut slot.used) {
                return self.slots.remove(&name).expect("it was just found");
            }
            self.queue.push_back(name);
        }
    }

    fn forget(&mut self, gone: impl Fn(&OsStr) -> bool) -> Vec<Slot> {
        self.invalidations += 1;
        let mut forgotten = Vec::new();
        self.queue.retain(|name| {
            let gone = gone(name);
            if gone {
                forgotten.extend(self.slots.remove(name));
            }
            !gone
        });
        forgotten
    }
}

impl Disk for FileDisk {
    fn create(&self, path: &Path) -> io::Result<()> {
        self.handle(path, true).map(drop)
    }

    fn write(&self, path: &Path, position: u64, bytes: &[u8]) -> io::Result<()> {
        self.handle(path, false)?.file.write_all_at(bytes, position)
    }

    fn read(&self, path: &Path, position: u64, size_bytes: usize) -> io::Result<Vec<u8>> {
        let (file, mut bytes) = (&self.readable_handle(path)?.file, Vec::with_capacity(size_bytes));
        while bytes.len() < size_bytes {
            let at = position + bytes.len() as u64;
            // The standard library would have the buffer zeroed first.
            if retry_on_intr(|| pread(file, spare_capacity(&mut bytes), at))? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        bytes.truncate(size_bytes);
        Ok(bytes)
    }

    #[cfg(target_os = "linux")]
    fn evict(&self, path: &Path, position: u64, size_bytes: u64) {
        if let Ok(handle) = self.handle(path, false) {
            let length = std::num::NonZeroU64::new(size_bytes);
            _ = rustix::fs::fadvise(&handle.file, position, length, rustix::fs::Advice::DontNeed);
        }
    }

    fn size_bytes(&self, path: &Path) -> io::Result<u64> {
        Ok(fs::metadata(path)?.len())
    }

    fn resize(&self, path: &Path, size_bytes: u64) -> io::Result<()> {
        self.handle(path, false)?.file.set_len(size_bytes)
    }

    fn fsync(&self, path: &Path) -> io::Result<FsyncOutcome> {
        let handle = self.handle(path, false)?;
        handle.file.sync_data().inspect_err(|_| evict_from_page_cache(&handle.file))?;
        let watched = handle.watching.swap(true, Ordering::Relaxed);
        Ok(if watched { FsyncOutcome::Confirmed } else { FsyncOutcome::Unverified })
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let result = fs::rename(from, to);
        self.forget(from);
        self.forget(to);
        if to.is_dir() {
            self.forget_dir(from);
        }
        result
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        let result = fs::remove_file(path);
        self.forget(path);
        result
    }

    fn create_dir(&self, dir: &Path) -> io::Result<()> {
        fs::create_dir_all(dir)
    }

    fn is_dir(&self, path: &Path) -> bool {
        path.is_dir()
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<String>> {
        let mut names = self
            .with_descriptor(|| fs::read_dir(dir))?
            .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
            .collect::<io::Result<Vec<_>>>()?;
        names.sort_unstable();
        Ok(names)
    }

    fn fsync_dir(&self, dir: &Path) -> io::Result<()> {
        // The parent of a bare name is the empty path.
        let dir = if dir.as_os_str().is_empty() { Path::new(".") } else { dir };
        self.with_descriptor(|| File::open(dir))?.sync_all()
    }

    fn remove_dir(&self, dir: &Path) -> io::Result<()> {
        let result = self.with_descriptor(|| fs::remove_dir_all(dir));
        self.forget_dir(dir);
        result
    }

    fn remove_empty_dir(&self, dir: &Path) -> io::Result<()> {
        fs::remove_dir(dir)
    }

    fn space(&self, dir: &Path) -> io::Result<DiskSpace> {
        let statistics = rustix::fs::statvfs(dir)?;
        let bytes = |blocks: u64| blocks.saturating_mul(statistics.f_frsize);
        Ok(DiskSpace {
            total_bytes: bytes(statistics.f_blocks),
            free_bytes: bytes(statistics.f_bavail),
        })
    }

    fn allocate(&self, path: &Path, position: u64, size_bytes: u64) -> io::Result<()> {
        let file = &self.handle(path, false)?.file;
        match fallocate(file, FallocateFlags::empty(), position, size_bytes) {
            Err(Errno::OPNOTSUPP) => file.write_all_at(&vec![0; size_bytes as usize], position),
            allocated => Ok(allocated?),
        }
    }
}

/// Linux keeps the pages that it failed to write, marked clean. A restarted process would read them
/// back and take them for stored.
fn evict_from_page_cache(_file: &File) {
    #[cfg(target_os = "linux")]
    let _ = rustix::fs::fadvise(_file, 0, None, rustix::fs::Advice::DontNeed);
}
