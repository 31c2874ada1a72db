//! The producer state at an earlier offset, derived from the current state without reading the log.
//!
//! A producer's later batches have displaced some of those that it had at that offset. It cannot
//! retry the displaced ones, because it never has more batches in flight than are remembered.

use std::collections::BTreeMap;

use bytes::{Buf, BufMut};
use millrace_ids::Offset;

use super::entry::Producer;
use super::{Producers, upsert_all};
use crate::encoding::{DecodeError, Section, Sections};
use crate::producer_memory::ProducerStateMemory;

impl Producers {
    /// Encodes the `max_count` producers that wrote last before `end`. All producers must be packed.
    pub(crate) fn encode_before(&self, end: Offset, max_count: usize, out: &mut Vec<u8>) {
        let mut by_end_offset = BTreeMap::new();
        for producer in self.packed.iter().filter_map(|producer| producer.before(end)) {
            let mut item = Vec::new();
            producer.encode(&mut item);
            item.put_i32(producer.coordinator_epoch);
            by_end_offset.insert(producer.end_offset, item);
            if by_end_offset.len() > max_count {
                by_end_offset.pop_first();
            }
        }
        out.extend(by_end_offset.into_values().flatten());
    }

    pub(crate) fn decode_before(
        sections: &Sections<'_>,
        end: Offset,
        memory: &ProducerStateMemory,
    ) -> Result<Producers, DecodeError> {
        let mut decoded = sections.items(Section::Producers, |bytes| {
            let mut producer = Producer::decode(bytes)?;
            producer.coordinator_epoch = bytes.try_get_i32()?;
            Ok(producer)
        })?;
        decoded.sort_by_key(|producer| producer.id);
        decoded.dedup_by_key(|producer| producer.id);
        let mut producers = Producers::with_memory(memory);
        upsert_all(&mut producers.packed, decoded.into_iter().filter_map(|one| one.before(end)));
        producers.last_end = end;
        Ok(producers)
    }
}
