//! The last offset of each key, in memory that does not depend on the keys.

use std::fmt;

use millrace_ids::Offset;
use sha2::{Digest, Sha256};

/// A key stands as 128 bits of its SHA-256, so that nobody can choose two that collide.
type Fingerprint = [u8; 16];

/// Open addressing, in 24 bytes a slot.
pub(super) struct LastOffsets {
    slots: Vec<(Fingerprint, Offset)>,
    room: usize,
}

/// What the table takes for each key that it can hold, with its share of the vacant slots.
pub const COMPACTION_KEY_BYTES: usize = 30;

const VACANT: Offset = Offset(-1);

impl LastOffsets {
    pub(super) fn new(max_keys: usize) -> LastOffsets {
        LastOffsets { slots: vec![([0; 16], VACANT); max_keys + max_keys / 4 + 1], room: max_keys }
    }

    /// Returns `false` if the key is new, and there is no room for it.
    pub(super) fn insert(&mut self, key: &[u8], offset: Offset) -> bool {
        let (at, fingerprint) = self.find(key);
        if self.slots[at].1 == VACANT {
            let Some(room) = self.room.checked_sub(1) else { return false };
            self.room = room;
        }
        self.slots[at] = (fingerprint, offset);
        true
    }

    pub(super) fn has_later(&self, key: &[u8], offset: Offset) -> bool {
        self.slots[self.find(key).0].1 > offset
    }

    /// The key's slot, or the vacant one that it would take. Some slots always stay vacant.
    fn find(&self, key: &[u8]) -> (usize, Fingerprint) {
        let fingerprint = *Sha256::digest(key).first_chunk().expect("a digest has 32 bytes");
        let mut at = u128::from_le_bytes(fingerprint) as usize % self.slots.len();
        while self.slots[at].1 != VACANT && self.slots[at].0 != fingerprint {
            at = (at + 1) % self.slots.len();
        }
        (at, fingerprint)
    }
}

impl fmt::Debug for LastOffsets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LastOffsets").field("room", &self.room).finish_non_exhaustive()
    }
}
