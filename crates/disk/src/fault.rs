//! The classes of I/O errors that concern a whole volume.

use std::io;

use rustix::io::Errno;

/// What a failed call says about the volume or the process, rather than about one file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DiskFault {
    /// The volume has no free block or inode, or a quota is used up.
    Full,
    /// The device fails or is gone, or the file system is corrupt or read-only.
    Failing,
    /// The process or the machine is out of file descriptors, which says nothing about the volume.
    OutOfDescriptors,
}

impl DiskFault {
    pub fn classify(error: &io::Error) -> Option<DiskFault> {
        if matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded) {
            return Some(DiskFault::Full);
        }
        match Errno::from_io_error(error)? {
            Errno::NFILE | Errno::MFILE => Some(DiskFault::OutOfDescriptors),
            Errno::IO | Errno::ROFS | Errno::NXIO | Errno::NODEV | Errno::BADMSG => {
                Some(DiskFault::Failing)
            }
            // Network file systems report a lost server in these ways.
            Errno::STALE | Errno::NOTCONN | Errno::TIMEDOUT => Some(DiskFault::Failing),
            #[cfg(target_os = "linux")]
            Errno::UCLEAN | Errno::REMOTEIO | Errno::NODATA => Some(DiskFault::Failing),
            _ => None,
        }
    }
}
