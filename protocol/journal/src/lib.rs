//! The cluster state on a local disk.
