//! The last offset of each key, like Kafka's offset map. Its memory use does not depend on the
//! keys' sizes.

use std::fmt;

use millrace_ids::Offset;
use sha2::{Digest, Sha256};

/// A key is represented by 128 bits of its SHA-256, so that nobody can choose two keys that
/// collide.
type Fingerprint = [u8; 16];

/// A hash table with open addressing and 24 bytes per slot.
pub(super) struct LastOffsets {
    /// Each slot holds a key's fingerprint and last offset, or is [`VACANT`].
    ///
    /// Invariant: at least one slot is vacant, so every probe ends.
    slots: Vec<(Fingerprint, Offset)>,
    /// The table accepts this many more keys.
    remaining_keys: usize,
}

/// The memory that the table needs for each key that it can hold, including a share of the vacant
/// slots.
pub const COMPACTION_KEY_BYTES: usize = 30;

const VACANT: Offset = Offset(-1);

impl LastOffsets {
    pub(super) fn new(max_keys: usize) -> LastOffsets {
        LastOffsets {
            slots: vec![([0; 16], VACANT); max_keys + max_keys / 4 + 1],
            remaining_keys: max_keys,
        }
    }

    /// Sets the key's last offset. Returns `false` if the key is new and the table is full.
    pub(super) fn insert(&mut self, key: &[u8], offset: Offset) -> bool {
        let (index, fingerprint) = self.find(key);
        if self.slots[index].1 == VACANT {
            let Some(remaining_keys) = self.remaining_keys.checked_sub(1) else { return false };
            self.remaining_keys = remaining_keys;
        }
        self.slots[index] = (fingerprint, offset);
        true
    }

    pub(super) fn has_later(&self, key: &[u8], offset: Offset) -> bool {
        self.slots[self.find(key).0].1 > offset
    }

    /// Returns the key's slot, or the vacant slot that it would take.
    fn find(&self, key: &[u8]) -> (usize, Fingerprint) {
        let fingerprint = *Sha256::digest(key).first_chunk().expect("a digest has 32 bytes");
        let mut index = u128::from_le_bytes(fingerprint) as usize % self.slots.len();
        while self.slots[index].1 != VACANT && self.slots[index].0 != fingerprint {
            index = (index + 1) % self.slots.len();
        }
        (index, fingerprint)
    }
}

impl fmt::Debug for LastOffsets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LastOffsets").field("room", &self.remaining_keys).finish_non_exhaustive()
    }
}
