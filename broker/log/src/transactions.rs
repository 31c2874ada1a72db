//! Which transactions are open in a log, and which were aborted (KIP-98).

use std::collections::BTreeMap;

use bytes::{Buf, BufMut, TryGetError};
use millrace_cluster::{Offset, Timestamp};
use millrace_wire::batch::Header;

use crate::log::Log;

/// It follows from the batches' headers alone.
#[derive(Clone, Debug, Default)]
pub(crate) struct Open {
    first_by_producer: BTreeMap<i64, Offset>,
    producer_by_first: BTreeMap<Offset, i64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Aborted {
    pub producer_id: i64,
    pub first: Offset,
    pub(crate) marker: Offset,
    /// No transaction that ends after this one began below this.
    pub(crate) stable: Offset,
}

/// What a log knows of one producer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProducerState {
    pub id: i64,
    pub epoch: i16,
    /// -1 if it has sent nothing in this epoch.
    pub last_sequence: i32,
    pub last_timestamp: Timestamp,
    /// Where its last batch or marker ends.
    pub end: Offset,
    /// The same for the oldest of the few batches that are remembered, if there is one.
    pub oldest_end: Offset,
    /// Of its last marker; -1 if there was none.
    pub coordinator_epoch: i32,
    pub open_since: Option<Offset>,
}

impl Log {
    /// The last stable offset: below it, every transaction has ended.
    ///
    /// A marker counts before it is committed. Its outcome was committed before it was written, so
    /// the next leader will be given the same.
    pub fn stable_offset(&self, high_watermark: Offset) -> Offset {
        let first_open = self.state.producers.open.first();
        first_open.map_or(high_watermark, |first| first.max(self.floor()).min(high_watermark))
    }

    /// The aborted transactions that reach from before `to` to `from` or beyond, by first offset.
    pub fn aborted(&self, from: Offset, to: Offset) -> Vec<Aborted> {
        let all = &self.state.aborted;
        let mut found = Vec::new();
        for aborted in &all[all.partition_point(|it| it.marker < from)..] {
            found.extend((aborted.first < to).then_some(*aborted));
            if aborted.stable >= to {
                break;
            }
        }
        found.sort_by_key(|aborted| aborted.first);
        found
    }

    pub fn producer(&self, id: i64) -> Option<ProducerState> {
        self.state.producers.describe(id)
    }

    /// Those with a transaction open.
    pub fn open_producers(&self) -> impl Iterator<Item = ProducerState> {
        self.state.producers.open.first_by_producer.keys().filter_map(|&id| self.producer(id))
    }

    pub fn producers(&self) -> impl Iterator<Item = ProducerState> {
        self.state.producers.ids().filter_map(|id| self.producer(id))
    }
}

impl Open {
    pub(crate) fn record(&mut self, header: &Header) {
        if header.is_control() {
            let first = self.first_by_producer.remove(&header.producer_id);
            first.map(|first| self.producer_by_first.remove(&first));
        } else if header.is_transactional() && self.since(header.producer_id).is_none() {
            self.insert(header.producer_id, header.base_offset);
        }
    }

    pub(crate) fn insert(&mut self, producer_id: i64, first: Offset) {
        self.first_by_producer.insert(producer_id, first);
        self.producer_by_first.insert(first, producer_id);
    }

    pub(crate) fn since(&self, producer_id: i64) -> Option<Offset> {
        self.first_by_producer.get(&producer_id).copied()
    }

    pub(crate) fn first(&self) -> Option<Offset> {
        self.producer_by_first.keys().next().copied()
    }
}

impl Aborted {
    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        [self.producer_id, self.first.0, self.marker.0, self.stable.0]
            .into_iter()
            .for_each(|it| out.put_i64(it));
    }

    pub(crate) fn decode(bytes: &mut &[u8]) -> Result<Aborted, TryGetError> {
        Ok(Aborted {
            producer_id: bytes.try_get_i64()?,
            first: Offset(bytes.try_get_i64()?),
            marker: Offset(bytes.try_get_i64()?),
            stable: Offset(bytes.try_get_i64()?),
        })
    }
}
