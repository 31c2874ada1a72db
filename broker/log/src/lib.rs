//! One partition's records on disk: segments of Kafka batches, their indexes, leader epochs and
//! producer state. `docs/internals/storage.md` describes the files.
//!
//! A [`Log`] is synchronous and lives under its owner's lock. An append writes to the page cache and
//! never syncs. Whatever may wait for the device is a job, planned under the lock and run outside it.
//! Any number of [`ReadJob`]s, [`SearchJob`]s and [`ScrubJob`]s may run at any time. Of [`FlushJob`]s,
//! [`RetentionJob`]s, [`Log::truncate`] and [`Log::truncate_fully_and_start_at`], the owner plans and runs one at a time.
//! One [`CompactionJob`] or [`RepairJob`] may run beside reads and syncs, and beside nothing else.
//!
//! The crate knows nothing of replication or of what is committed. It owns no clock or thread, and
//! reaches files only through [`Disk`](millrace_disk::Disk).

mod append;
mod compaction;
mod corruption;
mod cursor;
mod disk_monitor;
mod encoding;
mod epochs;
mod error;
mod flipped_bit;
mod floor_file;
mod folder;
mod index;
mod isolation;
mod log;
mod producers;
mod read;
mod recovery;
mod repair;
mod replay;
mod retention;
mod salvage;
mod scan;
mod scrub;
mod search;
mod segment;
mod state;
mod sync;
mod transactions;
mod truncate;
mod turns;

pub use append::AppendInfo;
pub use compaction::*;
pub use disk_monitor::{DiskMonitor, DiskSample};
pub use error::*;
pub use log::{Log, LogConfig};
pub use producers::{ProducerStateMemory, SpillFile};
pub use read::{ReadJob, ReadOutcome};
pub use repair::{CopyJob, RangeCopy, RepairJob, RepairPatch, RepairRange};
pub use retention::RetentionJob;
pub use salvage::SalvageRemoval;
pub use scrub::{ScrubJob, ScrubOutcome};
pub use search::{SearchJob, TimestampAndOffset, TimestampQuery};
pub use sync::{FlushDepth, FlushJob, FlushOutcome};
pub use transactions::{AbortedTxn, ProducerState};
