//! What a compaction pass needs to know about producers and transactions, outside the log's lock.

use std::cell::RefCell;
use std::ops::Range;

use millrace_ids::Offset;
use millrace_kafka_wire::batch::BatchHeader;

use super::Producers;
use super::transactions::{AbortedIndex, AbortedTxn};
use crate::error::LogError;

/// The aborted transactions are looked up for this many offsets at a time.
const LOOKAHEAD_OFFSETS: i64 = 256;

/// The producer state as it was when the pass was planned. It shares its packed blocks with the
/// log.
#[derive(Debug)]
pub(crate) struct ProducerView {
    producers: Producers,
    aborted: AbortedIndex,
    /// This caches the offsets that were last looked up, and the aborted transactions that overlap
    /// them.
    nearby: RefCell<(Range<Offset>, Vec<AbortedTxn>)>,
}

impl ProducerView {
    pub(crate) fn new(producers: &Producers, aborted: &AbortedIndex) -> ProducerView {
        ProducerView {
            producers: producers.packed_copy(),
            aborted: aborted.clone(),
            nearby: RefCell::default(),
        }
    }

    /// Whether the batch is its producer's last, or one that the producer may still retry.
    pub(crate) fn remembers(&self, header: &BatchHeader) -> bool {
        let end = header.end_offset();
        self.producers.get(header.producer_id).is_some_and(|producer| {
            producer.end_offset == end
                || producer.batches().iter().any(|sent| sent.end_offset == end)
        })
    }

    pub(crate) fn is_aborted(&self, header: &BatchHeader) -> bool {
        if !header.is_transactional() {
            return false;
        }
        let base_offset = header.base_offset;
        let (offsets, nearby) = &mut *self.nearby.borrow_mut();
        if !offsets.contains(&base_offset) {
            *offsets = base_offset..Offset(base_offset.0.saturating_add(LOOKAHEAD_OFFSETS));
            *nearby = self.aborted.overlapping(offsets.start, offsets.end);
        }
        nearby.iter().any(|aborted| {
            aborted.producer_id == header.producer_id
                && (aborted.first_offset..aborted.marker_offset).contains(&base_offset)
        })
    }

    /// No result of the other methods may be acted on until this check has passed.
    pub(crate) fn check_readable(&self) -> Result<(), LogError> {
        self.producers.check_readable()?;
        self.aborted.check_readable()
    }
}
