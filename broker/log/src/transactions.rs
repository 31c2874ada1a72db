//! The log's queries about its producers and transactions.

use std::collections::BTreeMap;

use millrace_ids::Offset;

use crate::error::LogError;
use crate::log::Log;
use crate::producers::{AbortedTxn, ProducerState};

/// [`Log::producers`] lists at most this many producers, plus those with an open transaction.
const MAX_LISTED_PRODUCERS: usize = 10_000;

impl Log {
    /// Returns the last stable offset, below which every transaction has ended.
    ///
    /// A marker counts even before it is committed. The transaction coordinator committed the
    /// outcome before it wrote the marker, so the next leader will be given the same marker.
    pub fn last_stable_offset(&self, high_watermark: Offset) -> Offset {
        // Any batch that has not been replayed yet may have begun a transaction.
        let first_open =
            self.state.producers.open.first().into_iter().chain(self.replay_from).min();
        match first_open {
            Some(first_offset) => first_offset.max(self.log_start_offset()).min(high_watermark),
            None => high_watermark,
        }
    }

    /// Returns the aborted transactions that overlap the offsets `from..to`, sorted by first
    /// offset.
    pub fn aborted_between(&self, from: Offset, to: Offset) -> Result<Vec<AbortedTxn>, LogError> {
        let index = &self.state.aborted;
        let mut found = index.overlapping(from, to);
        index.check_readable()?;
        found.sort_by_key(|aborted| aborted.first_offset);
        Ok(found)
    }

    /// Returns the state of a producer that the log knows.
    ///
    /// The result is also `None` if the state has spilled to disk and cannot be read. Every later
    /// append then fails. The state of a producer with an open transaction never spills.
    pub fn producer(&self, id: i64) -> Option<ProducerState> {
        self.state.producers.describe(id)
    }

    /// Returns the producers that have an open transaction, in id order.
    pub fn producers_with_open_transaction(&self) -> impl Iterator<Item = ProducerState> {
        self.state.producers.open.producer_ids().filter_map(|id| self.producer(id))
    }

    /// Returns the producers that wrote most recently and those with an open transaction, in id
    /// order.
    pub fn producers(&self) -> impl Iterator<Item = ProducerState> {
        let mut by_end = BTreeMap::new();
        let producers = self.state.producers.describe_all();
        for producer in producers.filter(|producer| producer.transaction_first_offset.is_none()) {
            by_end.insert(producer.end_offset, producer);
            if by_end.len() > MAX_LISTED_PRODUCERS {
                by_end.pop_first();
            }
        }
        let mut listed: Vec<_> =
            by_end.into_values().chain(self.producers_with_open_transaction()).collect();
        listed.sort_by_key(|producer| producer.id);
        listed.into_iter()
    }
}
