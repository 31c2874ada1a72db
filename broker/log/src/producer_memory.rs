//! The memory budget that all logs of a broker share for producer state and aborted transactions,
//! and the spill file that holds what does not fit.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use parking_lot::Mutex;

/// The spill file is an array of slots of this size. Each slot holds one block.
pub(crate) const SLOT_BYTES: usize = 4096;
/// The memory that a block uses even after it has spilled.
const BLOCK_OVERHEAD_BYTES: usize = 128;
/// A smaller block stays in memory, because spilling it would save too little.
const MIN_SPILLED_BYTES: usize = 256;

/// A scratch file. It need not survive the process, because the checkpoints and the logs hold
/// everything that is written to it.
pub trait SpillFile: Debug + Send + Sync {
    fn write(&self, position: u64, bytes: &[u8]) -> io::Result<()>;

    fn read(&self, position: u64, size_bytes: usize) -> io::Result<Vec<u8>>;

    /// Frees the space from `size_bytes` on.
    fn truncate(&self, size_bytes: u64) -> io::Result<()>;
}

/// A memory budget that logs share. The default budget is unbounded, and never spills.
///
/// Half of the budget is for active producers. The other half is for the packed blocks of idle
/// producers and aborted transactions.
#[derive(Clone, Debug, Default)]
pub struct ProducerStateMemory(Option<Arc<Pool>>);

#[derive(Debug)]
struct Pool {
    /// Unpacked and packed state may each use this much memory.
    half_budget_bytes: usize,
    /// This is the sum of all [`Reservation`]s.
    unpacked_bytes: AtomicUsize,
    /// This is the memory that all [`Packed`] blocks use.
    packed_bytes: AtomicUsize,
    file: Box<dyn SpillFile>,
    slots: Mutex<Slots>,
}

#[derive(Debug, Default)]
struct Slots {
    /// This is the length of the file, in slots.
    ///
    /// Invariant: the last slot is in use.
    count: u64,
    /// These slots below `count` are unused.
    free: BTreeSet<u64>,
}

/// One log's share of the memory for unpacked state. Dropping it releases that memory.
#[derive(Debug, Default)]
pub(crate) struct Reservation {
    memory: ProducerStateMemory,
    size_bytes: usize,
}

/// The immutable bytes of one block. Dropping it frees its memory or its slot in the spill file.
#[derive(Debug)]
pub(crate) struct Packed {
    memory: ProducerStateMemory,
    place: Place,
}

#[derive(Debug)]
enum Place {
    Resident(Bytes),
    Spilled { slot: u64, size_bytes: usize, crc: u32 },
}

impl ProducerStateMemory {
    pub fn new(budget_bytes: usize, file: Box<dyn SpillFile>) -> ProducerStateMemory {
        ProducerStateMemory(Some(Arc::new(Pool {
            half_budget_bytes: budget_bytes / 2,
            unpacked_bytes: AtomicUsize::new(0),
            packed_bytes: AtomicUsize::new(0),
            file,
            slots: Mutex::default(),
        })))
    }

    pub fn used_bytes(&self) -> usize {
        let Some(pool) = &self.0 else { return 0 };
        pool.unpacked_bytes.load(Relaxed) + pool.packed_bytes.load(Relaxed)
    }

    pub(crate) fn is_bounded(&self) -> bool {
        self.0.is_some()
    }

    /// Whether unpacked state exceeds its budget, so that logs must pack even their active
    /// producers.
    pub(crate) fn is_exhausted(&self) -> bool {
        let Some(pool) = &self.0 else { return false };
        pool.unpacked_bytes.load(Relaxed) > pool.half_budget_bytes
    }

    /// Stores a block of at most [`SLOT_BYTES`], in memory or in the spill file. If the disk
    /// rejects the write, the block stays in memory beyond the budget. Such a disk accepts no more
    /// records either.
    pub(crate) fn keep(&self, bytes: &[u8]) -> Packed {
        let spilled = self.0.as_ref().and_then(|pool| pool.spill_if_full(bytes));
        let place = spilled.unwrap_or_else(|| Place::Resident(Bytes::copy_from_slice(bytes)));
        if let Some(pool) = &self.0 {
            pool.packed_bytes.fetch_add(place.cost_bytes(), Relaxed);
        }
        Packed { memory: self.clone(), place }
    }
}

impl Pool {
    fn spill_if_full(&self, bytes: &[u8]) -> Option<Place> {
        // The other half of the packed budget is for the overhead of spilled blocks.
        let resident_limit_bytes = self.half_budget_bytes / 2;
        let fits = self.packed_bytes.load(Relaxed) + bytes.len() <= resident_limit_bytes;
        if fits || bytes.len() < MIN_SPILLED_BYTES {
            return None;
        }
        let slot = self.take_slot();
        if let Err(error) = self.file.write(slot * SLOT_BYTES as u64, bytes) {
            tracing::debug!(%error, "cannot spill producer state, so it stays in memory");
            self.free_slot(slot);
            return None;
        }
        Some(Place::Spilled { slot, size_bytes: bytes.len(), crc: crc_fast::crc32_iscsi(bytes) })
    }

    fn take_slot(&self) -> u64 {
        let mut slots = self.slots.lock();
        slots.free.pop_first().unwrap_or_else(|| {
            slots.count += 1;
            slots.count - 1
        })
    }

    fn free_slot(&self, slot: u64) {
        let slots = &mut *self.slots.lock();
        let count_before = slots.count;
        slots.free.insert(slot);
        while slots.count > 0 && slots.free.remove(&(slots.count - 1)) {
            slots.count -= 1;
        }
        // The file shrinks by 1 MiB at a time. That happens under the lock, so that no slot in use
        // is truncated.
        if slots.count.div_ceil(256) < count_before.div_ceil(256) {
            _ = self.file.truncate(slots.count * SLOT_BYTES as u64);
        }
    }
}

impl Place {
    fn cost_bytes(&self) -> usize {
        match self {
            Place::Resident(bytes) => BLOCK_OVERHEAD_BYTES + bytes.len(),
            Place::Spilled { .. } => BLOCK_OVERHEAD_BYTES,
        }
    }
}

impl Packed {
    pub(crate) fn read(&self) -> io::Result<Bytes> {
        match self.place {
            Place::Resident(ref bytes) => Ok(bytes.clone()),
            Place::Spilled { slot, size_bytes, crc } => {
                let pool = self.memory.0.as_ref().expect("only a pool spills");
                let bytes = pool.file.read(slot * SLOT_BYTES as u64, size_bytes)?;
                if crc_fast::crc32_iscsi(&bytes) != crc {
                    return Err(io::Error::other("a spilled block's checksum is wrong"));
                }
                Ok(bytes.into())
            }
        }
    }
}

impl Drop for Packed {
    fn drop(&mut self) {
        let Some(pool) = &self.memory.0 else { return };
        pool.packed_bytes.fetch_sub(self.place.cost_bytes(), Relaxed);
        if let Place::Spilled { slot, .. } = self.place {
            pool.free_slot(slot);
        }
    }
}

impl Reservation {
    pub(crate) fn new(memory: &ProducerStateMemory, size_bytes: usize) -> Reservation {
        let mut reservation = Reservation { memory: memory.clone(), size_bytes: 0 };
        reservation.resize(size_bytes);
        reservation
    }

    pub(crate) fn resize(&mut self, size_bytes: usize) {
        let old_bytes = std::mem::replace(&mut self.size_bytes, size_bytes);
        if let Some(pool) = self.memory.0.as_ref().filter(|_| old_bytes != size_bytes) {
            pool.unpacked_bytes.fetch_add(size_bytes.wrapping_sub(old_bytes), Relaxed);
        }
    }
}

impl Clone for Reservation {
    fn clone(&self) -> Reservation {
        Reservation::new(&self.memory, self.size_bytes)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.resize(0);
    }
}
