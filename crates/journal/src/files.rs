//! File operations that a power failure cannot undo or leave half done.

use std::io::ErrorKind;
use std::path::Path;

use millrace_disk::{Disk, FsyncOutcome};

use crate::Error;

/// Replaces the file's contents. After a crash the file holds either all the old bytes or all the
/// new ones.
///
/// The bytes are first written to `<path>.tmp`, so each path may have only one writer at a time.
pub fn write_atomically(disk: &dyn Disk, path: &Path, bytes: &[u8]) -> Result<(), Error> {
    let temporary = path.with_added_extension("tmp");
    create_empty(disk, &temporary)?;
    write_durably(disk, &temporary, 0, bytes)?;
    disk.rename(&temporary, path).map_err(Error::io("replace", path))?;
    fsync_directory(disk, parent(path))
}

/// Removes the file, if it exists, so that no crash brings it back.
pub fn remove_durably(disk: &dyn Disk, path: &Path) -> Result<(), Error> {
    match disk.remove(path) {
        Err(cause) if cause.kind() != ErrorKind::NotFound => Err(Error::io("remove", path)(cause)),
        // A file that is already gone may have been removed by a process that died before its fsync.
        _ => fsync_directory(disk, parent(path)),
    }
}

/// Creates the directory and its missing ancestors, so that no crash removes them.
pub fn create_directory_durably(disk: &dyn Disk, path: &Path) -> Result<(), Error> {
    let is_missing = |ancestor: &&Path| !ancestor.as_os_str().is_empty() && !disk.is_dir(ancestor);
    let missing: Vec<_> = path.ancestors().take_while(is_missing).collect();
    if !missing.is_empty() {
        disk.create_dir(path).map_err(Error::io("create the directory", path))?;
    }
    missing.into_iter().try_for_each(|directory| fsync_directory(disk, parent(directory)))
}

/// Creates the file, or truncates it if it exists.
pub(crate) fn create_empty(disk: &dyn Disk, path: &Path) -> Result<(), Error> {
    disk.create(path).and_then(|()| disk.resize(path, 0)).map_err(Error::io("create", path))
}

/// Writes and fsyncs the bytes. If the disk cannot confirm the fsync, this reads them back.
pub(crate) fn write_durably(
    disk: &dyn Disk,
    path: &Path,
    position: u64,
    bytes: &[u8],
) -> Result<(), Error> {
    disk.write(path, position, bytes).map_err(Error::io("write", path))?;
    if disk.fsync(path).map_err(Error::io("fsync", path))? == FsyncOutcome::Confirmed {
        return Ok(());
    }
    let stored = disk.read(path, position, bytes.len()).map_err(Error::io("verify", path))?;
    if stored != bytes {
        return Err(Error::io("verify", path)(std::io::Error::other("the device lost a write")));
    }
    Ok(())
}

pub(crate) fn read(disk: &dyn Disk, path: &Path) -> Result<Vec<u8>, Error> {
    let bytes = disk.size_bytes(path).and_then(|size| disk.read(path, 0, size as usize));
    bytes.map_err(Error::io("read", path))
}

pub(crate) fn read_if_present(disk: &dyn Disk, path: &Path) -> Result<Option<Vec<u8>>, Error> {
    match read(disk, path) {
        Err(Error::Io { cause, .. }) if cause.kind() == ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}

pub(crate) fn fsync_directory(disk: &dyn Disk, directory: &Path) -> Result<(), Error> {
    disk.fsync_dir(directory).map_err(Error::io("fsync", directory))
}

fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}
