//! A sorted table in packed blocks, which may spill to disk. Clones share their blocks.

use std::io;
use std::marker::PhantomData;
use std::sync::{Arc, OnceLock};

use millrace_kafka_wire::varint;

use super::memory::{Packed, ProducerStateMemory, SLOT_BYTES};
use crate::error::LogError;

/// A lookup unpacks one block, so this bounds its time.
pub(crate) const MAX_BLOCK_ENTRIES: usize = 256;
/// A block that shrinks below this is joined with the next.
const MIN_BLOCK_ENTRIES: usize = 64;

/// A row of a [`Table`].
pub(crate) trait Entry: Copy {
    /// What the first entry of a block is packed against.
    const ZERO: Self;

    fn key(&self) -> i64;

    /// Each block knows its least rank, so that a search by rank reads only the blocks that matter.
    fn rank(&self) -> i64;

    fn pack(&self, previous: &Self, out: &mut Vec<u8>);

    fn unpack(previous: &Self, bytes: &mut &[u8]) -> Option<Self>;
}

/// If a spilled block cannot be read, the table acts as if the block were empty, and
/// [`Table::check`] fails from then on. Nothing may rely on a result until that check has passed.
#[derive(Clone, Debug)]
pub(crate) struct Table<E> {
    /// In the order of their keys. None is empty.
    blocks: Arc<Vec<Arc<Block>>>,
    memory: ProducerStateMemory,
    failure: OnceLock<String>,
    entries: PhantomData<E>,
}

#[derive(Debug)]
pub(crate) struct Block {
    pub(crate) first_key: i64,
    pub(crate) last_key: i64,
    pub(crate) least_rank: i64,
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

    /// Moves a table that has no budget into `memory`. Returns whether it did.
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

    /// The entries from `key` on, of the blocks that `is_wanted` selects.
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

    /// Adds entries whose keys rise, and are above all that are here.
    pub(crate) fn append(&mut self, entries: &[E]) {
        let packed = self.pack(entries);
        Arc::make_mut(&mut self.blocks).extend(packed);
    }

    /// Adds entries whose keys rise. Each replaces the one that has its key.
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
            // The sort is stable, so the new entry of a key comes first, and is the one that stays.
            merged.sort_by_key(E::key);
            merged.dedup_by_key(|entry| entry.key());
            let packed = self.pack(&merged);
            Arc::make_mut(&mut self.blocks).splice(after - 1..after, packed);
            entries = &entries[count..];
        }
    }

    /// Lets `change` alter or remove the entries of each selected block. Their keys must stay.
    pub(crate) fn edit(
        &mut self,
        is_selected: impl Fn(&Block) -> bool,
        mut change: impl FnMut(&mut Vec<E>),
    ) {
        if !self.blocks.iter().any(|block| is_selected(block)) {
            return;
        }
        let (mut blocks, mut pending) = (Vec::new(), Vec::new());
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
        let (mut position, mut previous) = (0, E::ZERO);
        std::iter::from_fn(move || {
            let mut rest = &bytes[position..];
            previous = E::unpack(&previous, &mut rest)?;
            position = bytes.len() - rest.len();
            Some(previous)
        })
    }

    /// Makes blocks of about equal size, so that insertions do not leave tiny ones behind.
    fn pack(&self, entries: &[E]) -> Vec<Arc<Block>> {
        let (Some(first), Some(last)) = (entries.first(), entries.last()) else {
            return Vec::new();
        };
        if entries.len() <= MAX_BLOCK_ENTRIES {
            let (mut bytes, mut previous) = (Vec::with_capacity(SLOT_BYTES), &E::ZERO);
            let mut least_rank = i64::MAX;
            for entry in entries {
                entry.pack(previous, &mut bytes);
                (previous, least_rank) = (entry, least_rank.min(entry.rank()));
            }
            if bytes.len() <= SLOT_BYTES {
                let (first_key, last_key) = (first.key(), last.key());
                let packed = self.memory.keep(&bytes);
                return vec![Arc::new(Block { first_key, last_key, least_rank, packed })];
            }
        }
        let (left, right) = entries.split_at(entries.len() / 2);
        [self.pack(left), self.pack(right)].concat()
    }
}

/// Writes a number in few bytes if it is close to `reference`.
pub(crate) fn put_delta(out: &mut Vec<u8>, value: i64, reference: i64) {
    varint::put_signed(out, value.wrapping_sub(reference));
}

pub(crate) fn take_delta(bytes: &mut &[u8], reference: i64) -> Option<i64> {
    varint::take_long(bytes).map(|delta| reference.wrapping_add(delta))
}
