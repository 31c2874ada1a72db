//! Stores each object as the file whose path below the root is its key. Every call blocks.
//!
//! A write fills a temporary file in the root, and renames it. Checking the condition, renaming and
//! deleting happen under one lock file, which is never held during an fsync. Reads take no lock, and
//! write nothing.

use std::collections::BTreeSet;
use std::fs::{self, File, Metadata, Permissions, TryLockError};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;
use millrace_bucket::{BucketError, BucketResult, Condition, Object, Version};
use tempfile::NamedTempFile;

use crate::check_key;

/// The lock is on a file, because NFS does not share a lock on a directory between machines.
const LOCK_FILE: &str = ".lock";
const TEMPORARY_PREFIX: &str = ".upload-";
/// A frozen process may hold the lock, and must not tie up the threads of the others for ever.
const LOCK_TIMEOUT: Duration = Duration::from_secs(10);
const LOCK_RETRY_INTERVAL: Duration = Duration::from_millis(1);
/// No file system stores modification times in larger steps.
const COARSEST_TIME_STEP: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(super) struct Tree {
    root: PathBuf,
    /// A root that has never existed is an empty bucket. One that disappears is a missing bucket.
    has_seen_root: AtomicBool,
}

/// The keys of what is directly in a directory.
#[derive(Default)]
pub(super) struct Children {
    pub(super) objects: Vec<String>,
    pub(super) directories: Vec<String>,
}

impl Tree {
    pub(super) fn new(root: PathBuf) -> Tree {
        Tree { root, has_seen_root: AtomicBool::new(false) }
    }

    pub(super) fn get(&self, key: &str, range: Option<Range<u64>>) -> BucketResult<Object> {
        let object = read_object(&self.path(key)?, range).map_err(describe)?;
        match object {
            Some(object) => {
                self.has_seen_root.store(true, Ordering::Relaxed);
                Ok(object)
            }
            None => self.has_root().and(Err(BucketError::NotFound)),
        }
    }

    pub(super) fn put(
        &self,
        key: &str,
        parts: &[Bytes],
        condition: &Condition,
    ) -> BucketResult<Version> {
        let path = self.path(key)?;
        if !self.has_root()? {
            self.create_root().map_err(describe)?;
        }
        let temporary = self.write_temporary(parts).map_err(describe)?;

        let lock = self.lock().map_err(describe)?;
        let current = if_present(fs::metadata(&path)).map_err(describe)?;
        let holds = Condition::replacing(current.as_ref().map(version_of));
        if *condition != Condition::None && *condition != holds {
            return Err(BucketError::ConditionFailed);
        }
        let version = assign_version(temporary.as_file(), current.as_ref()).map_err(describe)?;
        self.create_parents(key).map_err(describe)?;
        temporary.persist(&path).map_err(|failed| describe(failed.error))?;
        drop(lock);

        self.fsync_parents([key]).map_err(describe)?;
        Ok(version)
    }

    pub(super) fn delete(&self, keys: &[String]) -> BucketResult<()> {
        keys.iter().try_for_each(|key| check_key(key))?;
        if !self.has_root()? {
            return Ok(());
        }
        keys.iter().try_for_each(|key| self.remove(key)).map_err(describe)?;
        self.fsync_parents(keys.iter().map(String::as_str)).map_err(describe)
    }

    pub(super) fn children(&self, directory: &str) -> BucketResult<Children> {
        let mut children = Children::default();
        let entries = if_present(fs::read_dir(self.path(directory)?)).map_err(describe)?;
        self.has_root()?;
        for entry in entries.into_iter().flatten() {
            let entry = entry.map_err(describe)?;
            let Ok(name) = entry.file_name().into_string() else { continue };
            let Some(kind) = if_present(entry.file_type()).map_err(describe)? else { continue };
            let keys =
                if kind.is_dir() { &mut children.directories } else { &mut children.objects };
            keys.push(format!("{directory}/{name}"));
        }
        Ok(children)
    }

    /// Returns the keys of the directories in `directory`, without the empty ones that a crash left.
    pub(super) fn directories_with_objects(&self, directory: &str) -> BucketResult<Vec<String>> {
        let mut found = Vec::new();
        for child in self.children(directory)?.directories {
            let mut unread = vec![child.clone()];
            while let Some(next) = unread.pop() {
                let children = self.children(&next)?;
                if !children.objects.is_empty() {
                    found.push(child);
                    break;
                }
                unread.extend(children.directories);
            }
        }
        Ok(found)
    }

    fn path(&self, key: &str) -> BucketResult<PathBuf> {
        check_key(key)?;
        Ok(self.root.join(key))
    }

    fn has_root(&self) -> BucketResult<bool> {
        // This is read first, because another thread may create the root at any time.
        let has_seen_root = self.has_seen_root.load(Ordering::Relaxed);
        match fs::metadata(&self.root) {
            Ok(root) if root.is_dir() => {
                self.has_seen_root.store(true, Ordering::Relaxed);
                Ok(true)
            }
            Ok(_) => Err(describe(ErrorKind::NotADirectory.into())),
            Err(error) if error.kind() != ErrorKind::NotFound => Err(describe(error)),
            Err(_) if has_seen_root => {
                Err(BucketError::Misconfigured("the bucket's directory has disappeared".to_owned()))
            }
            Err(_) => Ok(false),
        }
    }

    fn create_root(&self) -> io::Result<()> {
        let missing_count = self.root.ancestors().take_while(|path| !path.exists()).count();
        fs::create_dir_all(&self.root)?;
        self.has_seen_root.store(true, Ordering::Relaxed);
        let mut changed = self.root.ancestors().skip(1).take(missing_count);
        changed.try_for_each(|directory| File::open(directory)?.sync_all())
    }

    /// Closing the returned file releases the lock.
    fn lock(&self) -> io::Result<File> {
        let file = File::options().create(true).append(true).open(self.root.join(LOCK_FILE))?;
        let deadline = Instant::now() + LOCK_TIMEOUT;
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(file),
                Err(TryLockError::Error(error)) => return Err(error),
                Err(TryLockError::WouldBlock) if Instant::now() >= deadline => {
                    return Err(io::Error::other("another process holds its lock"));
                }
                Err(TryLockError::WouldBlock) => std::thread::sleep(LOCK_RETRY_INTERVAL),
            }
        }
    }

    /// The file stays locked while it is open, which tells it from one whose writer has crashed.
    fn write_temporary(&self, parts: &[Bytes]) -> io::Result<NamedTempFile> {
        let lock = self.lock()?;
        self.remove_abandoned_files()?;
        let temporary = tempfile::Builder::new()
            .prefix(TEMPORARY_PREFIX)
            .permissions(Permissions::from_mode(0o666))
            .tempfile_in(&self.root)?;
        let mut file = temporary.as_file();
        file.lock()?;
        drop(lock);

        parts.iter().try_for_each(|part| file.write_all(part))?;
        file.sync_all()?;
        Ok(temporary)
    }

    /// The caller holds the lock.
    fn remove_abandoned_files(&self) -> io::Result<()> {
        for entry in fs::read_dir(&self.root)? {
            let entry = entry?;
            if entry.file_name().as_encoded_bytes().starts_with(TEMPORARY_PREFIX.as_bytes())
                && let Ok(file) = File::options().write(true).open(entry.path())
                && file.try_lock().is_ok()
            {
                if_present(fs::remove_file(entry.path()))?;
            }
        }
        Ok(())
    }

    /// The caller holds the lock. This never creates the root.
    fn create_parents(&self, key: &str) -> io::Result<()> {
        for parent in parents(key) {
            match fs::create_dir(self.root.join(parent)) {
                Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }

    /// Removes an object, and the directories that are then empty.
    fn remove(&self, key: &str) -> io::Result<()> {
        let _lock = self.lock()?;
        if_present(fs::remove_file(self.root.join(key)))?;
        for parent in parents(key).rev() {
            match if_present(fs::remove_dir(self.root.join(parent))) {
                Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => break,
                removed => removed?,
            };
        }
        Ok(())
    }

    /// Covers every level up to the root, because another writer may have created a directory and
    /// not yet made it durable.
    fn fsync_parents<'a>(&self, keys: impl IntoIterator<Item = &'a str>) -> io::Result<()> {
        for parent in BTreeSet::from_iter(keys.into_iter().flat_map(parents)) {
            if let Some(directory) = if_present(File::open(self.root.join(parent)))? {
                directory.sync_all()?;
            }
        }
        File::open(&self.root)?.sync_all()
    }
}

/// Returns the keys of the directories above an object, outermost first.
fn parents(key: &str) -> impl DoubleEndedIterator<Item = &str> {
    key.match_indices('/').map(|(end, _)| &key[..end])
}

fn read_object(path: &Path, range: Option<Range<u64>>) -> io::Result<Option<Object>> {
    let Some(mut file) = if_present(File::open(path))? else { return Ok(None) };
    let metadata = file.metadata()?;
    let range = range.map(|range| range.start..range.end.min(metadata.len()));
    if metadata.is_dir() || range.as_ref().is_some_and(Range::is_empty) {
        return Ok(None);
    }
    let range = range.unwrap_or(0..metadata.len());
    let size_bytes = range.end - range.start;
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(size_bytes as usize)?;
    file.seek(SeekFrom::Start(range.start))?;
    file.take(size_bytes).read_to_end(&mut bytes)?;
    Ok(Some(Object { bytes: bytes.into(), version: version_of(&metadata) }))
}

fn version_of(file: &Metadata) -> Version {
    let e_tag = format!("{}.{:09}-{}", file.mtime(), file.mtime_nsec(), file.len());
    Version { e_tag: Some(e_tag), version: None }
}

/// Gives `file` a later modification time than the file that it replaces, whatever the clock says and
/// however the file system rounds. So an object never returns to an earlier version.
fn assign_version(file: &File, replaced: Option<&Metadata>) -> io::Result<Version> {
    let previous = replaced.map_or(Ok(SystemTime::UNIX_EPOCH), Metadata::modified)?;
    file.set_modified(SystemTime::now().max(previous + Duration::from_micros(1)))?;
    if file.metadata()?.modified()? <= previous {
        file.set_modified(previous + COARSEST_TIME_STEP)?;
    }
    Ok(version_of(&file.metadata()?))
}

/// Turns the errors that mean "no such object" into `None`.
fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    use ErrorKind::{IsADirectory, NotADirectory, NotFound};
    match result {
        Err(error) if matches!(error.kind(), NotFound | NotADirectory | IsADirectory) => Ok(None),
        result => result.map(Some),
    }
}

fn describe(error: io::Error) -> BucketError {
    // Any other error's own text may name a temporary file, and so differ each time.
    let is_stable = error.raw_os_error().is_some() || error.kind() == ErrorKind::Other;
    let cause = if is_stable { error.to_string() } else { error.kind().to_string() };
    let text = format!("the bucket's directory is unusable: {cause}");
    match error.kind() {
        ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => {
            BucketError::AccessDenied(text)
        }
        ErrorKind::NotADirectory | ErrorKind::IsADirectory | ErrorKind::InvalidFilename => {
            BucketError::Misconfigured(text)
        }
        _ => BucketError::Unavailable(text),
    }
}
