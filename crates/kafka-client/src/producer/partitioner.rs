//! Chooses the partition of a record.

#[derive(Debug)]
pub(super) struct Partitioner {
    round_robin_counter: usize,
}

impl Partitioner {
    /// The round-robin starts at a random partition. Otherwise producers that each send one record
    /// would all write to the same partition.
    pub(super) fn new() -> Partitioner {
        Partitioner { round_robin_counter: usize::from(uuid::Uuid::new_v4().as_u128() as u16) }
    }

    pub(super) fn choose(&mut self, key: Option<&[u8]>, partition_count: usize) -> usize {
        if let Some(key) = key {
            return (murmur2(key) & 0x7fff_ffff) as usize % partition_count;
        }
        self.round_robin_counter += 1;
        self.round_robin_counter % partition_count
    }
}

/// The hash function and seed of Kafka's Java client, so that both send a key to the same
/// partition.
fn murmur2(bytes: &[u8]) -> u32 {
    const M: u32 = 0x5bd1_e995;
    let (words, rest) = bytes.as_chunks();
    let mut hash = 0x9747_b28c ^ bytes.len() as u32;
    for &word in words {
        let word = u32::from_le_bytes(word).wrapping_mul(M);
        hash = hash.wrapping_mul(M) ^ (word ^ word >> 24).wrapping_mul(M);
    }
    if !rest.is_empty() {
        let last_word = rest.iter().rfold(0, |word, &byte| word << 8 | u32::from(byte));
        hash = (hash ^ last_word).wrapping_mul(M);
    }
    hash = (hash ^ hash >> 13).wrapping_mul(M);
    hash ^ hash >> 15
}
