//! Small files that are written whole, and say what they are.
//!
//! The layout is `MLRC`, a format version, the contents, and a CRC-32C of all that. Both numbers
//! are four bytes, big-endian.

use std::path::Path;

use millrace_disk::Disk;

use crate::files::read_if_present;
use crate::{Error, checksum, write_atomically};

const MAGIC: &[u8; 4] = b"MLRC";

/// Replaces the file atomically.
pub fn write_checksummed(
    disk: &dyn Disk,
    path: &Path,
    format_version: u32,
    contents: &[u8],
) -> Result<(), Error> {
    let mut bytes = [MAGIC, &format_version.to_be_bytes(), contents].concat();
    bytes.extend(checksum(&bytes).to_be_bytes());
    write_atomically(disk, path, &bytes)
}

/// `None` only if there is no such file: damage, or another version, is an error.
pub fn read_checksummed(
    disk: &dyn Disk,
    path: &Path,
    format_version: u32,
) -> Result<Option<Vec<u8>>, Error> {
    let Some(bytes) = read_if_present(disk, path)? else { return Ok(None) };
    let cut_short = || Error::corrupt(path, "it is cut short");
    let (covered, stated) = bytes.split_last_chunk().ok_or_else(cut_short)?;
    let (magic, rest) = covered.split_first_chunk().ok_or_else(cut_short)?;
    let (version, contents) = rest.split_first_chunk().ok_or_else(cut_short)?;
    if magic != MAGIC {
        return Err(Error::corrupt(path, "it does not start as Millrace's files do"));
    }
    if checksum(covered) != u32::from_be_bytes(*stated) {
        return Err(Error::corrupt(path, "its checksum does not match"));
    }
    match u32::from_be_bytes(*version) {
        found if found == format_version => Ok(Some(contents.to_vec())),
        found => Err(Error::Version { path: path.to_owned(), found, supported: format_version }),
    }
}
