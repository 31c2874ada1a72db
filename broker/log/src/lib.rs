//! One partition's records on disk: segments of Kafka record batches, their indexes, the leader
//! epochs and the producer state. `docs/internals/storage.md` describes the files.
//!
//! A [`Log`] is synchronous, and its owner protects it with a lock. An append writes to the page
//! cache and never calls fsync. Everything that may wait for the device is a job, which the owner
//! plans under the lock and runs outside it. The owner must follow these rules:
//!
//! - Any number of [`ReadJob`]s, [`SearchJob`]s and [`ScrubJob`]s may run at any time.
//! - Only one [`FlushJob`], [`RetentionJob`], [`Log::truncate`] or
//!   [`Log::truncate_fully_and_start_at`] may be planned and run at a time.
//! - One [`CompactionJob`] or [`RepairJob`] may run beside reads, appends and flushes, but not
//!   beside retention or a truncation.
//!
//! The crate knows nothing about replication or the high watermark. It owns no clock or thread, and
//! reaches files only through [`Disk`](millrace_disk::Disk).

mod age;
mod append;
mod boundary;
mod compaction;
mod compaction_debt;
mod compaction_history;
mod corruption;
mod crc_mask;
mod cursor;
mod directory;
mod disk_monitor;
mod durable_state;
mod encoding;
mod epochs;
mod error;
mod file_name;
mod flipped_bit;
mod flush;
mod index;
mod isolation;
mod log;
mod prefix;
mod producer_memory;
mod producers;
mod purged_offset;
mod read;
mod recovery;
mod remote_history;
mod repair;
mod replay;
mod retention;
mod salvage;
mod salvage_search;
mod scan;
mod scrub;
mod search;
mod segment;
mod start_offset_file;
mod state;
mod transactions;
mod truncate;

pub use append::AppendInfo;
pub use compaction::*;
pub use disk_monitor::{DiskMonitor, DiskSample};
pub use error::*;
pub use flush::{FlushDepth, FlushJob, FlushOutcome};
pub use log::{Log, LogConfig};
pub use prefix::{PrefixJob, RemoteHistory};
pub use producer_memory::{ProducerStateMemory, SpillFile};
pub use producers::{AbortedTxn, ProducerState};
pub use read::{ReadJob, ReadOutcome};
pub use remote_history::{PositionJob, SegmentSummary};
pub use repair::{CopyJob, RangeCopy, RepairJob, RepairPatch, RepairRange};
pub use retention::{RetentionJob, has_expired};
pub use salvage::SalvageRemoval;
pub use salvage_search::SalvageSearch;
pub use scrub::{ScrubJob, ScrubOutcome};
pub use search::{SearchJob, TimestampAndOffset, TimestampQuery};
