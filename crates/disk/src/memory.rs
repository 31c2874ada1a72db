//! A disk in memory that can lose power, fill up, turn read-only and corrupt its files.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind};
use std::mem;
use std::ops::Bound;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use rustix::io::Errno;

use crate::content::{Content, CrashRandom};
use crate::{Disk, DiskSpace, FsyncOutcome};

/// A [`Disk`] for tests and simulation. The same calls and seeds give the same results.
///
/// The root, and the empty path that relative ones start from, always exist.
#[derive(Debug, Default)]
pub struct MemoryDisk(Mutex<Device>);

/// A way for a [`MemoryDisk`] to fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InjectedFault {
    /// Nothing can be created, and a write fails half done.
    Full,
    /// An fsync fails. As on Linux, what it should have written stays readable but is never written.
    Fsync,
    /// Every change fails without effect, as after the kernel has remounted the file system read-only.
    ReadOnly,
    /// Every change and fsync fails without effect, as if the process had died just before it.
    Halt,
}

/// What a [`MemoryDisk`] has been asked to do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DiskCounts {
    pub writes: u64,
    /// This counts the fsyncs of files and of directories.
    pub fsyncs: u64,
    pub read_bytes: u64,
}

#[derive(Clone, Debug, Default)]
struct Device {
    names: Names,
    durable_names: Names,
    unflushed_names: Vec<NameChange>,
    files: BTreeMap<u64, Content>,
    next_file: u64,
    /// The fault, and how many more changes and fsyncs come before it.
    fault: Option<(InjectedFault, u64)>,
    counts: DiskCounts,
    /// `None` means that the space is unlimited.
    capacity_bytes: Option<u64>,
    /// The space that other programs' files take.
    foreign_bytes: u64,
    /// A lower bound on the free space, which saves adding up all files for each write.
    min_free_bytes: u64,
}

/// Paths compare several times faster as text.
type Names = BTreeMap<OsString, Node>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Node {
    Dir,
    File(u64),
}

#[derive(Clone, Debug)]
enum NameChange {
    Create(PathBuf, Node),
    Rename { from: PathBuf, to: PathBuf, node: Node },
    Remove(PathBuf),
}

impl MemoryDisk {
    pub fn new() -> MemoryDisk {
        MemoryDisk::default()
    }

    /// Cuts the power, and ends any fault.
    ///
    /// Each unflushed write is kept, lost or torn. Each unflushed change of a name is kept or lost,
    /// except that the files of one directory appear in the order in which they were made.
    pub fn crash(&self, seed: u64) {
        let device = &mut *self.0.lock();
        let mut random = CrashRandom::new(seed);
        let mut stalled_dirs = BTreeSet::new();
        for change in mem::take(&mut device.unflushed_names) {
            let creates = matches!(change, NameChange::Create(..));
            if random.loses() || creates && stalled_dirs.contains(change.dir()) {
                stalled_dirs.extend(creates.then(|| change.dir().to_owned()));
            } else {
                change.apply(&mut device.durable_names);
            }
        }
        // A directory sorts before what it holds, so one pass drops all that lost its directory.
        device.names.clear();
        for (path, node) in mem::take(&mut device.durable_names) {
            if device.is_dir(parent(path.as_ref())) {
                device.names.insert(path, node);
            }
        }
        device.durable_names = device.names.clone();
        device.drop_nameless_files();
        device.files.values_mut().for_each(|content| content.crash(&mut random));
        device.fault = None;
    }

    /// Starts `fault` once `after_calls` more changes and fsyncs have been served.
    pub fn inject(&self, fault: InjectedFault, after_calls: u64) {
        self.0.lock().fault = Some((fault, after_calls));
    }

    /// Whether [`InjectedFault::Halt`] has begun.
    pub fn has_halted(&self) -> bool {
        self.0.lock().fault == Some((InjectedFault::Halt, 0))
    }

    pub fn set_capacity(&self, capacity_bytes: u64) {
        let mut device = self.0.lock();
        device.capacity_bytes = Some(capacity_bytes);
        device.min_free_bytes = 0;
    }

    /// Lets other programs' files take this much of the capacity.
    pub fn set_foreign_bytes(&self, foreign_bytes: u64) {
        let mut device = self.0.lock();
        device.foreign_bytes = foreign_bytes;
        device.min_free_bytes = 0;
    }

    /// Returns an independent copy, with the same unflushed writes and without the injected fault.
    pub fn duplicate(&self) -> MemoryDisk {
        MemoryDisk(Mutex::new(Device { fault: None, ..self.0.lock().clone() }))
    }

    /// Returns the paths of all files below `dir`, in order.
    pub fn files_below(&self, dir: &Path) -> Vec<PathBuf> {
        let device = self.0.lock();
        device.inside(dir).filter(|path| !device.is_dir(path)).map(Path::to_owned).collect()
    }

    /// Ends the fault.
    pub fn clear_fault(&self) {
        self.0.lock().fault = None;
    }

    /// Flips one bit, counted from the start of the file, in the cache and on the device alike.
    pub fn flip_bit(&self, path: &Path, bit: u64) -> io::Result<()> {
        let mut device = self.0.lock();
        let content = device.file(path)?;
        let at = (bit / 8) as usize;
        content.bytes().get(at).ok_or(ErrorKind::UnexpectedEof)?;
        content.flip(at, 1 << (bit % 8));
        Ok(())
    }

    pub fn counts(&self) -> DiskCounts {
        self.0.lock().counts
    }
}

impl Disk for MemoryDisk {
    fn create(&self, path: &Path) -> io::Result<()> {
        let mut device = self.0.lock();
        let fault = device.begin()?;
        if device.names.contains_key(path.as_os_str()) {
            return device.file(path).map(drop);
        }
        let id = device.next_file;
        device.create(path, Node::File(id), fault)?;
        device.files.insert(id, Content::default());
        device.next_file += 1;
        Ok(())
    }

    fn write(&self, path: &Path, position: u64, bytes: &[u8]) -> io::Result<()> {
        let mut device = self.0.lock();
        let full = device.begin()? == Some(InjectedFault::Full);
        device.counts.writes += 1;
        let size_bytes = device.file(path)?.size_bytes();
        let growth_bytes = (position + bytes.len() as u64).saturating_sub(size_bytes);
        let missing_bytes = growth_bytes - device.take_space(growth_bytes);
        let written_bytes = match full {
            true => bytes.len() / 2,
            false => bytes.len().saturating_sub(missing_bytes as usize),
        };
        device.file(path)?.write(position as usize, &bytes[..written_bytes]);
        if full || missing_bytes > 0 { Err(ErrorKind::StorageFull.into()) } else { Ok(()) }
    }

    fn read(&self, path: &Path, position: u64, size_bytes: usize) -> io::Result<Vec<u8>> {
        let mut device = self.0.lock();
        device.counts.read_bytes += size_bytes as u64;
        let range = position as usize..position as usize + size_bytes;
        Ok(device.file(path)?.bytes().get(range).ok_or(ErrorKind::UnexpectedEof)?.to_vec())
    }

    fn size_bytes(&self, path: &Path) -> io::Result<u64> {
        Ok(self.0.lock().file(path)?.size_bytes())
    }

    fn resize(&self, path: &Path, size_bytes: u64) -> io::Result<()> {
        let mut device = self.0.lock();
        device.begin()?;
        device.file(path)?.resize(size_bytes as usize);
        device.min_free_bytes = 0;
        Ok(())
    }

    fn fsync(&self, path: &Path) -> io::Result<FsyncOutcome> {
        let mut device = self.0.lock();
        let fault = device.begin()?;
        device.counts.fsyncs += 1;
        let content = device.file(path)?;
        fail_if_fsync_fault(fault).inspect_err(|_| content.fail_fsync())?;
        content.sync();
        Ok(FsyncOutcome::Confirmed)
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let mut device = self.0.lock();
        device.begin()?;
        if device.is_dir(from) {
            device.rename_dir(from, to);
            return Ok(());
        }
        device.file(from)?;
        let node = device.names[from.as_os_str()];
        device.change_name(NameChange::Rename { from: from.into(), to: to.into(), node });
        Ok(())
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        let mut device = self.0.lock();
        device.begin()?;
        device.file(path)?;
        device.change_name(NameChange::Remove(path.into()));
        Ok(())
    }

    fn create_dir(&self, dir: &Path) -> io::Result<()> {
        let mut device = self.0.lock();
        let fault = device.begin()?;
        let missing: Vec<_> = dir.ancestors().take_while(|dir| !device.is_dir(dir)).collect();
        missing.into_iter().rev().try_for_each(|dir| device.create(dir, Node::Dir, fault))
    }

    fn is_dir(&self, path: &Path) -> bool {
        self.0.lock().is_dir(path)
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<String>> {
        let device = self.0.lock();
        device.require_dir(dir)?;
        let inside = device.inside(dir).filter(|path| parent(path) == dir);
        Ok(inside.filter_map(|path| Some(path.file_name()?.to_string_lossy().into())).collect())
    }

    fn fsync_dir(&self, dir: &Path) -> io::Result<()> {
        let device = &mut *self.0.lock();
        let fault = device.begin()?;
        device.counts.fsyncs += 1;
        device.require_dir(dir)?;
        fail_if_fsync_fault(fault)?;
        // If this directory or one above it has been made anew, the removal of the old one must not
        // become durable later, and take the new one's files with it.
        let mut due_dirs = vec![dir.to_owned()];
        for change in &device.unflushed_names {
            if let NameChange::Remove(gone) = change
                && dir.starts_with(gone)
            {
                due_dirs.push(change.dir().to_owned());
            }
        }
        let is_due = |change: &mut NameChange| due_dirs.iter().any(|due| due == change.dir());
        for change in device.unflushed_names.extract_if(.., is_due) {
            change.apply(&mut device.durable_names);
        }
        device.drop_nameless_files();
        Ok(())
    }

    fn remove_dir(&self, dir: &Path) -> io::Result<()> {
        let mut device = self.0.lock();
        device.begin()?;
        device.require_dir(dir)?;
        let inside: Vec<_> = device.inside(dir).map(Path::to_owned).collect();
        inside.into_iter().rev().for_each(|path| device.change_name(NameChange::Remove(path)));
        Ok(())
    }

    fn remove_empty_dir(&self, dir: &Path) -> io::Result<()> {
        if !self.list(dir)?.is_empty() {
            return Err(ErrorKind::DirectoryNotEmpty.into());
        }
        self.remove_dir(dir)
    }

    fn space(&self, _dir: &Path) -> io::Result<DiskSpace> {
        let device = self.0.lock();
        let total_bytes = device.capacity_bytes.unwrap_or(u64::MAX);
        Ok(DiskSpace { total_bytes, free_bytes: device.free_bytes() })
    }

    fn allocate(&self, path: &Path, position: u64, size_bytes: u64) -> io::Result<()> {
        let mut device = self.0.lock();
        if device.begin()? == Some(InjectedFault::Full)
            || device.take_space(size_bytes) < size_bytes
        {
            return Err(ErrorKind::StorageFull.into());
        }
        device.file(path)?.allocate(position + size_bytes);
        Ok(())
    }
}

impl Device {
    /// Counts a change or an fsync, and gives the fault that it meets.
    fn begin(&mut self) -> io::Result<Option<InjectedFault>> {
        match &mut self.fault {
            None => Ok(None),
            Some((InjectedFault::Halt, 0)) => Err(io::Error::other("the disk has halted")),
            Some((InjectedFault::ReadOnly, 0)) => Err(Errno::ROFS.into()),
            Some((fault, 0)) => Ok(Some(*fault)),
            Some((_, calls)) => {
                *calls -= 1;
                Ok(None)
            }
        }
    }

    fn free_bytes(&self) -> u64 {
        let Some(capacity_bytes) = self.capacity_bytes else { return u64::MAX };
        let size_of = |node: &Node| match node {
            Node::Dir => 0,
            Node::File(id) => self.files[id].size_bytes(),
        };
        let used_bytes: u64 = self.names.values().map(size_of).sum();
        capacity_bytes.saturating_sub(used_bytes + self.foreign_bytes)
    }

    /// Takes as much of `wanted_bytes` as is free, and returns that.
    fn take_space(&mut self, wanted_bytes: u64) -> u64 {
        if wanted_bytes > self.min_free_bytes {
            self.min_free_bytes = self.free_bytes();
        }
        let taken_bytes = wanted_bytes.min(self.min_free_bytes);
        self.min_free_bytes -= taken_bytes;
        taken_bytes
    }

    fn file(&mut self, path: &Path) -> io::Result<&mut Content> {
        match self.names.get(path.as_os_str()).ok_or(ErrorKind::NotFound)? {
            Node::Dir => Err(ErrorKind::IsADirectory.into()),
            Node::File(id) => Ok(self.files.get_mut(id).expect("a named file is kept")),
        }
    }

    /// The directory itself, and all below it.
    fn inside(&self, dir: &Path) -> impl Iterator<Item = &Path> {
        let prefix = dir.as_os_str().as_encoded_bytes();
        let from =
            self.names.range::<OsStr, _>((Bound::Included(dir.as_os_str()), Bound::Unbounded));
        let near = from
            .map(|(path, _)| path)
            .take_while(move |path| path.as_encoded_bytes().starts_with(prefix));
        near.map(Path::new).filter(move |path| path.starts_with(dir))
    }

    fn is_dir(&self, path: &Path) -> bool {
        path.parent().is_none() || self.names.get(path.as_os_str()) == Some(&Node::Dir)
    }

    fn require_dir(&self, path: &Path) -> io::Result<()> {
        if self.is_dir(path) { Ok(()) } else { Err(ErrorKind::NotFound.into()) }
    }

    fn create(&mut self, path: &Path, node: Node, fault: Option<InjectedFault>) -> io::Result<()> {
        self.require_dir(parent(path))?;
        if self.names.contains_key(path.as_os_str()) {
            return Err(ErrorKind::AlreadyExists.into());
        } else if fault == Some(InjectedFault::Full) || self.take_space(1) == 0 {
            return Err(ErrorKind::StorageFull.into());
        }
        self.change_name(NameChange::Create(path.into(), node));
        Ok(())
    }

    /// Makes the rename and all earlier changes of names durable, as a journal commit may.
    fn rename_dir(&mut self, from: &Path, to: &Path) {
        let moved = |(path, node): (OsString, Node)| match Path::new(&path).strip_prefix(from) {
            Ok(rest) => {
                (to.components().chain(rest.components()).collect::<PathBuf>().into(), node)
            }
            Err(_) => (path, node),
        };
        self.names = mem::take(&mut self.names).into_iter().map(moved).collect();
        self.durable_names = self.names.clone();
        self.unflushed_names.clear();
    }

    fn change_name(&mut self, change: NameChange) {
        change.apply(&mut self.names);
        self.unflushed_names.push(change);
    }

    fn drop_nameless_files(&mut self) {
        let unflushed = self.unflushed_names.iter().filter_map(|change| match change {
            NameChange::Create(_, node) | NameChange::Rename { node, .. } => Some(node),
            NameChange::Remove(_) => None,
        });
        let named: BTreeSet<u64> = (self.durable_names.values().chain(unflushed))
            .filter_map(|node| if let Node::File(id) = node { Some(*id) } else { None })
            .collect();
        self.files.retain(|id, _| named.contains(id));
    }
}

impl NameChange {
    fn dir(&self) -> &Path {
        let (Self::Create(path, _) | Self::Rename { to: path, .. } | Self::Remove(path)) = self;
        parent(path)
    }

    fn apply(&self, names: &mut Names) {
        match self {
            NameChange::Create(path, node) => drop(names.insert(path.into(), *node)),
            NameChange::Rename { from, to, node } => {
                names.remove(from.as_os_str());
                names.insert(to.into(), *node);
            }
            NameChange::Remove(gone) => {
                if !matches!(names.remove(gone.as_os_str()), Some(Node::File(_))) {
                    names.retain(|path, _| !Path::new(path).starts_with(gone));
                }
            }
        }
    }
}

fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

fn fail_if_fsync_fault(fault: Option<InjectedFault>) -> io::Result<()> {
    if fault == Some(InjectedFault::Fsync) { Err(Errno::IO.into()) } else { Ok(()) }
}
