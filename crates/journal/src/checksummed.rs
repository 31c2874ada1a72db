//! Small files that are always written whole, and carry a format version and a checksum.
//!
//! The layout is `MLRC`, the format version, the contents, and a CRC-32C of everything before it.
//! Both numbers have four bytes and are big-endian.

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

/// Returns the file's contents, or `None` if the file does not exist. Corruption and a different
/// format version are errors.
pub fn read_checksummed(
    disk: &dyn Disk,
    path: &Path,
    format_version: u32,
) -> Result<Option<Vec<u8>>, Error> {
    let Some(bytes) = read_if_present(disk, path)? else { return Ok(None) };
    let truncated = || Error::corrupt(path, "the file is truncated");
    let (covered, stored_checksum) = bytes.split_last_chunk().ok_or_else(truncated)?;
    let (magic, rest) = covered.split_first_chunk().ok_or_else(truncated)?;
    let (version, contents) = rest.split_first_chunk().ok_or_else(truncated)?;
    if magic != MAGIC {
        return Err(Error::corrupt(path, "the file has the wrong magic number"));
    }
    if checksum(covered) != u32::from_be_bytes(*stored_checksum) {
        return Err(Error::corrupt(path, "the file's checksum does not match"));
    }
    match u32::from_be_bytes(*version) {
        found if found == format_version => Ok(Some(contents.to_vec())),
        found => Err(Error::Version { path: path.to_owned(), found, supported: format_version }),
    }
}
