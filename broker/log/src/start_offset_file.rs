//! A second copy of the log start offset, stored as the name of an empty `.log_start_offset` file.
//!
//! A rebuilt checkpoint takes the offset from this file, so deleted records stay deleted and a log
//! without segments keeps its end offset. Renaming the file needs no free disk space.

use std::collections::BTreeSet;
use std::io::ErrorKind;

use millrace_ids::Offset;

use crate::directory::LogDirectory;
use crate::error::LogError;
use crate::file_name::FileName;

/// Returns the highest offset that such a file states, or 0 if there is no file.
pub(crate) fn load(directory: &LogDirectory, names: &BTreeSet<FileName>) -> Offset {
    let offsets = names.iter().filter_map(|name| match name {
        FileName::LogStartOffset(log_start_offset) => Some(*log_start_offset),
        _ => None,
    });
    let log_start_offset = offsets.max().unwrap_or_default();
    *directory.start_offset_file.lock() = log_start_offset;
    log_start_offset
}

/// Renames or creates the file. The change is durable after the next fsync of the directory.
pub(crate) fn store(directory: &LogDirectory, log_start_offset: Offset) -> Result<(), LogError> {
    let stored = *directory.start_offset_file.lock();
    if log_start_offset == stored {
        return Ok(());
    }
    let from = directory.path(FileName::LogStartOffset(stored));
    let to = directory.path(FileName::LogStartOffset(log_start_offset));
    match directory.disk.rename(&from, &to) {
        Ok(()) => {}
        Err(error) if error.kind() == ErrorKind::NotFound => directory.create(&to)?,
        Err(error) => return Err(LogError::write("replace", &to, error)),
    }
    *directory.start_offset_file.lock() = log_start_offset;
    Ok(())
}
