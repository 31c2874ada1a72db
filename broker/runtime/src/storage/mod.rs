//! The broker's volume: its layout, the threads that wait for it, its free space and its health.

mod activity;
mod directory_lock;
mod faults;
mod free_space;
mod health;
mod io;
mod observed_disk;
mod reserve;
mod volume;

pub(crate) use faults::DiskFaults;
pub use free_space::FreeSpace;
pub use health::DiskHealth;
pub use io::{DiskIo, ReadPriority};
pub(crate) use reserve::Reserve;
pub(crate) use volume::{CleanShutdown, ReplicaDirectory};
pub use volume::{OpenedVolume, Volume};
