//! A second home for the log start offset: the name of an empty file.
//!
//! A rebuilt checkpoint takes the offset from there, so deleted records stay deleted and a log
//! without segments keeps its end. Renaming the file needs no free block.

use std::collections::BTreeSet;
use std::io::ErrorKind;

use millrace_ids::Offset;

use crate::error::LogError;
use crate::folder::{Folder, Name};

/// Returns the offset that the folder's files state, or 0.
pub(crate) fn load(folder: &Folder, names: &BTreeSet<Name>) -> Offset {
    let floors = names.iter().filter_map(|name| match name {
        Name::Floor(floor) => Some(*floor),
        _ => None,
    });
    let floor = floors.max().unwrap_or_default();
    *folder.floor_file.lock() = floor;
    floor
}

/// The change is durable once the folder is synced.
pub(crate) fn store(folder: &Folder, floor: Offset) -> Result<(), LogError> {
    let stored = *folder.floor_file.lock();
    if floor == stored {
        return Ok(());
    }
    let (from, to) = (folder.path(Name::Floor(stored)), folder.path(Name::Floor(floor)));
    match folder.disk.rename(&from, &to) {
        Ok(()) => {}
        Err(error) if error.kind() == ErrorKind::NotFound => folder.create(&to)?,
        Err(error) => return Err(LogError::write("replace", &to, error)),
    }
    *folder.floor_file.lock() = floor;
    Ok(())
}
