//! Changes to files that a power cut cannot undo or leave half done.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::Path;

use crate::Error;

/// Replaces the file's contents: after a crash it holds all the old bytes or all the new.
///
/// It goes through `<path>.tmp`, so one path takes one writer at a time.
pub fn write_atomically(path: impl AsRef<Path>, bytes: &[u8]) -> Result<(), Error> {
    let path = path.as_ref();
    let draft = path.with_added_extension("tmp");
    let mut file = File::create(&draft).map_err(Error::io("create", &draft))?;
    file.write_all(bytes).map_err(Error::io("write", &draft))?;
    file.sync_all().map_err(Error::io("sync", &draft))?;
    fs::rename(&draft, path).map_err(Error::io("replace", path))?;
    sync_folder(parent(path))
}

/// Removes the file, if it is there, so that no crash brings it back.
pub fn remove_durably(path: impl AsRef<Path>) -> Result<(), Error> {
    let path = path.as_ref();
    match fs::remove_file(path) {
        Err(cause) if cause.kind() != ErrorKind::NotFound => Err(Error::io("remove", path)(cause)),
        // A file that is already gone may have been removed by a process that died before its sync.
        _ => sync_folder(parent(path)),
    }
}

/// Creates the folder and its missing ancestors, so that no crash takes them away.
pub fn create_folder_durably(path: impl AsRef<Path>) -> Result<(), Error> {
    let path = path.as_ref();
    let is_missing = |folder: &&Path| !folder.as_os_str().is_empty() && !folder.exists();
    let missing: Vec<_> = path.ancestors().take_while(is_missing).collect();
    fs::create_dir_all(path).map_err(Error::io("create the folder", path))?;
    missing.into_iter().try_for_each(|folder| sync_folder(parent(folder)))
}

pub(crate) fn read_if_present(path: &Path) -> Result<Option<Vec<u8>>, Error> {
    match fs::read(path) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
        read => read.map(Some).map_err(Error::io("read", path)),
    }
}

pub(crate) fn sync_folder(folder: &Path) -> Result<(), Error> {
    File::open(folder).and_then(|file| file.sync_all()).map_err(Error::io("sync", folder))
}

fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
