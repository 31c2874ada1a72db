//! A sorted table of packed blocks, which may spill to disk. Clones share their blocks.

use std::io;
use std::marker::PhantomData;
use std::sync::{Arc, OnceLock};

use millrace_kafka_wire::varint;

use crate::error::LogError;
use crate::producer_memory::{Packed, ProducerStateMemory, SLOT_BYTES};

/// A lookup decodes one block, so this bounds its time.
pub(crate) const MAX_BLOCK_ENTRIES: usize = 256;
/// A block that shrinks below this is merged with the next block.
const MIN_BLOCK_ENTRIES: usize = 64;

/// A row of a [`Table`].
pub(crate) trait Entry: Copy {
    /// The first entry of a block is encoded relative to this value.
    const ZERO: Self;

    /// The table is sorted by this key, which is unique.
    fn key(&self) -> i64;

    /// A second value to search by. Each block records its minimum rank, so a search reads only the
    /// blocks that can match.
    fn rank(&self) -> i64;

    /// Encodes the entry relative to the previous one.
    fn pack(&self, previous: &Self, out: &mut Vec<u8>);

    fn unpack(previous: &Self, bytes: &mut &[u8]) -> Option<Self>;
}

/// If a spilled block cannot be read, the table treats the block as empty, and [`Table::check`]
/// fails from then on. No result may be relied on until that check has passed.
#[derive(Clone, Debug)]
pub(crate) struct Table<E> {
    /// The blocks are in key order.
    ///
    /// Invariant: no block is empty, and their key ranges do not overlap.
    blocks: Arc<Vec<Arc<Block>>>,
    /// The blocks are charged to this budget.
    memory: ProducerStateMemory,
    /// This holds the first error from reading a spilled block.
    failure: OnceLock<String>,
    entries: PhantomData<E>,
}

#[derive(Debug)]
pub(crate) struct Block {
    pub(crate) first_key: i64,
    pub(crate) last_key: i64,
    pub(crate) min_rank: i64,
    packed: Packed,
}

impl<E> Default for Table<E> {
    fn default() -> Table<E> {
        let (blocks, memory, failure) = Default::default();
        Table { blocks, memory, failure, entries: PhantomData }
    }
}

impl<E: Entry> Table<E> {
    pub(crate) fn memory(&self) -> &ProducerStateMemory {
        &self.memory
    }

    /// Moves the table into `memory` if it has no budget yet, and returns whether it did.
    pub(crate) fn attach(&mut self, memory: &ProducerStateMemory) -> bool {
        let is_new = !self.memory.is_bounded() && memory.is_bounded();
        if is_new {
            self.memory = memory.clone();
            self.edit(|_| true, |_| ());
        }
        is_new
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.blocks.is_empty()
    }

    pub(crate) fn check(&self) -> Result<(), LogError> {
        let Some(failure) = self.failure.get() else { return Ok(()) };
        Err(LogError::io("read", "the spill file".as_ref(), io::Error::other(failure.clone())))
    }

    pub(crate) fn get(&self, key: i64) -> Option<E> {
        let block = self.blocks_from(key).first().filter(|block| block.first_key <= key)?;
        self.read(block).find(|entry| entry.key() >= key).filter(|entry| entry.key() == key)
    }

    /// Returns the entries from `key` on, from the blocks that `is_wanted` selects.
    pub(crate) fn scan(
        &self,
        key: i64,
        is_wanted: impl Fn(&Block) -> bool,
    ) -> impl Iterator<Item = E> {
        let blocks = self.blocks_from(key).iter().filter(move |block| is_wanted(block));
        blocks.flat_map(|block| self.read(block)).filter(move |entry| entry.key() >= key)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = E> {
        self.scan(i64::MIN, |_| true)
    }

    /// Adds entries. Their keys must be increasing, and above all keys in the table.
    pub(crate) fn append(&mut self, entries: &[E]) {
        let packed = self.pack(entries);
        Arc::make_mut(&mut self.blocks).extend(packed);
    }

    /// Adds entries, and replaces any entry with the same key. The keys must be increasing.
    pub(crate) fn upsert(&mut self, mut entries: &[E]) {
        if self.blocks.is_empty() {
            return self.append(entries);
        }
        while let Some(first) = entries.first() {
            let after = self.blocks.partition_point(|block| block.first_key <= first.key()).max(1);
            let count = match self.blocks.get(after) {
                Some(next) => entries.partition_point(|entry| entry.key() < next.first_key),
                None => entries.len(),
            };
            let mut merged = entries[..count].to_vec();
            merged.extend(self.read(&self.blocks[after - 1]));
            // The sort is stable, so a key's new entry comes first and survives the deduplication.
            merged.sort_by_key(E::key);
            merged.dedup_by_key(|entry| entry.key());
            let packed = self.pack(&merged);
            Arc::make_mut(&mut self.blocks).splice(after - 1..after, packed);
            entries = &entries[count..];
        }
    }

    /// Lets `change` modify or remove the entries of each selected block. It must not change their
    /// keys.
    pub(crate) fn edit(
        &mut self,
        is_selected: impl Fn(&Block) -> bool,
        mut change: impl FnMut(&mut Vec<E>),
    ) {
        if !self.blocks.iter().any(|block| is_selected(block)) {
            return;
        }
        let mut blocks = Vec::new();
        let mut pending = Vec::new();
        for block in Arc::unwrap_or_clone(std::mem::take(&mut self.blocks)) {
            if is_selected(&block) {
                let mut entries = self.read(&block).collect();
                change(&mut entries);
                pending.append(&mut entries);
            } else if pending.is_empty() {
                blocks.push(block);
            } else {
                pending.extend(self.read(&block));
            }
            if pending.len() >= MIN_BLOCK_ENTRIES {
                blocks.extend(self.pack(&std::mem::take(&mut pending)));
            }
        }
        blocks.extend(self.pack(&pending));
        self.blocks = Arc::new(blocks);
    }

    fn blocks_from(&self, key: i64) -> &[Arc<Block>] {
        &self.blocks[self.blocks.partition_point(|block| block.last_key < key)..]
    }

    fn read(&self, block: &Block) -> impl Iterator<Item = E> + use<E> {
        let bytes = block.packed.read().unwrap_or_else(|error| {
            self.failure.get_or_init(|| error.to_string());
            Default::default()
        });
        let mut position = 0;
        let mut previous = E::ZERO;
        std::iter::from_fn(move || {
            let mut rest = &bytes[position..];
            previous = E::unpack(&previous, &mut rest)?;
            position = bytes.len() - rest.len();
            Some(previous)
        })
    }

    /// Packs entries into blocks of about equal size, so that insertions leave no tiny blocks.
    fn pack(&self, entries: &[E]) -> Vec<Arc<Block>> {
        let (Some(first), Some(last)) = (entries.first(), entries.last()) else {
            return Vec::new();
        };
        if entries.len() <= MAX_BLOCK_ENTRIES {
            let mut bytes = Vec::with_capacity(SLOT_BYTES);
            let mut previous = &E::ZERO;
            let mut min_rank = i64::MAX;
            for entry in entries {
                entry.pack(previous, &mut bytes);
                previous = entry;
                min_rank = min_rank.min(entry.rank());
            }
            if bytes.len() <= SLOT_BYTES {
                let first_key = first.key();
                let last_key = last.key();
                let packed = self.memory.keep(&bytes);
                return vec![Arc::new(Block { first_key, last_key, min_rank, packed })];
            }
        }
        let (left, right) = entries.split_at(entries.len() / 2);
        [self.pack(left), self.pack(right)].concat()
    }
}

/// Writes `value` as a varint relative to `reference`, which takes few bytes if they are close.
pub(crate) fn put_delta(out: &mut Vec<u8>, value: i64, reference: i64) {
    varint::put_signed(out, value.wrapping_sub(reference));
}

pub(crate) fn take_delta(bytes: &mut &[u8], reference: i64) -> Option<i64> {
    varint::take_long(bytes).map(|delta| reference.wrapping_add(delta))
}
