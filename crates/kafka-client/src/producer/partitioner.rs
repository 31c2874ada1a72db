//! Which partition a record goes to.

#[derive(Debug)]
pub(super) struct Partitioner {
    turn: usize,
}

impl Partitioner {
    /// From a random turn, or producers of one record each would fill only the first partition.
    pub(super) fn new() -> Partitioner {
        Partitioner { turn: usize::from(uuid::Uuid::new_v4().as_u128() as u16) }
    }

    pub(super) fn choose(&mut self, key: Option<&[u8]>, count: usize) -> usize {
        self.turn += usize::from(key.is_none());
        key.map_or(self.turn, |key| (murmur2(key) & 0x7fff_ffff) as usize) % count
    }
}

/// With the seed of Kafka's Java client, so that a key lands where that puts it.
fn murmur2(bytes: &[u8]) -> u32 {
    const M: u32 = 0x5bd1_e995;
    let (words, rest) = bytes.as_chunks();
    let mut hash = 0x9747_b28c ^ bytes.len() as u32;
    for &word in words {
        let word = u32::from_le_bytes(word).wrapping_mul(M);
        hash = hash.wrapping_mul(M) ^ (word ^ word >> 24).wrapping_mul(M);
    }
    if !rest.is_empty() {
        hash = (hash ^ rest.iter().rfold(0, |word, &byte| word << 8 | u32::from(byte)))
            .wrapping_mul(M);
    }
    hash = (hash ^ hash >> 13).wrapping_mul(M);
    hash ^ hash >> 15
}
