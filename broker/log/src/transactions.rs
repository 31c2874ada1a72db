//! Which transactions are open in a log, and which were aborted (KIP-98).

use std::collections::{BTreeMap, BTreeSet};

use bytes::{Buf, BufMut, TryGetError};
use millrace_ids::{Offset, Timestamp};
use millrace_kafka_wire::batch::BatchHeader;

use crate::error::LogError;
use crate::log::Log;
use crate::producers::ProducerStateMemory;
use crate::producers::table::{Block, Entry, Table, put_delta, take_delta};

/// The newest aborted transactions are packed once there are this many.
const MAX_UNPACKED_ABORTED: usize = 32;
/// [`Log::producers`] lists no more than this, apart from those with a transaction open.
const MAX_LISTED_PRODUCERS: usize = 10_000;

/// It follows from the batches' headers alone.
#[derive(Clone, Debug, Default)]
pub(crate) struct Open {
    first_by_producer: BTreeMap<i64, Offset>,
    producer_by_first: BTreeMap<Offset, i64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AbortedTxn {
    pub producer_id: i64,
    pub first_offset: Offset,
    pub(crate) marker: Offset,
    /// No transaction that ends after this one began below this.
    pub(crate) stable: Offset,
}

/// The aborted transactions of a log, in the order of their markers. Clones share most of it.
///
/// A spilled block may turn out to be unreadable. Nothing may be acted on, or stored, until
/// [`AbortedIndex::check_readable`] has passed.
#[derive(Clone, Debug, Default)]
pub(crate) struct AbortedIndex {
    packed: Table<AbortedTxn>,
    /// These follow the packed ones.
    newest: Vec<AbortedTxn>,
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
    pub end_offset: Offset,
    /// The same for the oldest of the few batches that are remembered, if there is one.
    pub oldest_end_offset: Offset,
    /// Of its last marker; -1 if there was none.
    pub coordinator_epoch: i32,
    pub transaction_first_offset: Option<Offset>,
}

impl Log {
    /// The last stable offset: below it, every transaction has ended.
    ///
    /// A marker counts before it is committed. Its outcome was committed before it was written, so
    /// the next leader will be given the same.
    pub fn last_stable_offset(&self, high_watermark: Offset) -> Offset {
        // While batches have yet to be replayed, any of them may have begun a transaction.
        let first_open =
            self.state.producers.open.first().into_iter().chain(self.replay_from).min();
        first_open
            .map_or(high_watermark, |first| first.max(self.log_start_offset()).min(high_watermark))
    }

    /// The aborted transactions that reach from before `to` to `from` or beyond, by first offset.
    pub fn aborted_between(&self, from: Offset, to: Offset) -> Result<Vec<AbortedTxn>, LogError> {
        let index = &self.state.aborted;
        let mut found = index.overlapping(from, to);
        index.check_readable()?;
        found.sort_by_key(|aborted| aborted.first_offset);
        Ok(found)
    }

    /// `None` also if the producer's state has spilled and cannot be read, after which every append
    /// fails. That cannot happen to one with a transaction open.
    pub fn producer(&self, id: i64) -> Option<ProducerState> {
        self.state.producers.describe(id)
    }

    /// Those with a transaction open.
    pub fn producers_with_open_transaction(&self) -> impl Iterator<Item = ProducerState> {
        self.state.producers.open.producer_ids().filter_map(|id| self.producer(id))
    }

    /// Those that wrote last and those with a transaction open, in the order of their ids.
    pub fn producers(&self) -> impl Iterator<Item = ProducerState> {
        let mut by_end = BTreeMap::new();
        for producer in
            self.state.producers.describe_all().filter(|it| it.transaction_first_offset.is_none())
        {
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

impl Open {
    pub(crate) fn record(&mut self, header: &BatchHeader) {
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

    pub(crate) fn producer_ids(&self) -> impl Iterator<Item = i64> {
        self.first_by_producer.keys().copied()
    }

    pub(crate) fn count(&self) -> usize {
        self.first_by_producer.len()
    }

    pub(crate) fn first(&self) -> Option<Offset> {
        self.producer_by_first.keys().next().copied()
    }
}

impl AbortedIndex {
    /// Puts an index that has no budget yet under this one.
    pub(crate) fn attach(&mut self, memory: &ProducerStateMemory) {
        self.packed.attach(memory);
    }

    pub(crate) fn check_readable(&self) -> Result<(), LogError> {
        self.packed.check()
    }

    /// Adds transactions whose markers follow all that are here.
    pub(crate) fn extend(&mut self, transactions: impl IntoIterator<Item = AbortedTxn>) {
        for aborted in transactions {
            self.newest.push(aborted);
            if self.newest.len() >= MAX_UNPACKED_ABORTED {
                self.packed.upsert(&std::mem::take(&mut self.newest));
            }
        }
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = AbortedTxn> {
        self.iter_from(Offset(i64::MIN))
    }

    /// Those whose marker is at `from` or later.
    pub(crate) fn iter_from(&self, from: Offset) -> impl Iterator<Item = AbortedTxn> {
        self.scan(from, |_| true)
    }

    /// Those that reach from before `to` to `from` or beyond.
    pub(crate) fn overlapping(&self, from: Offset, to: Offset) -> Vec<AbortedTxn> {
        let mut found = Vec::new();
        for aborted in self.scan(from, |block| block.least_rank < to.0) {
            found.extend((aborted.first_offset < to).then_some(aborted));
            if aborted.stable >= to {
                break;
            }
        }
        found
    }

    /// Removes those whose marker is at `end` or later.
    pub(crate) fn truncate(&mut self, end: Offset) {
        self.retain_in(|block| block.last_key >= end.0, |aborted| aborted.marker < end);
    }

    /// Removes those whose marker is before `start`.
    pub(crate) fn forget_below(&mut self, start: Offset) {
        self.retain_in(|block| block.first_key < start.0, |aborted| aborted.marker >= start);
    }

    pub(crate) fn forget_markers(&mut self, markers: &BTreeSet<Offset>) {
        let has_any = |block: &Block| {
            markers.range(Offset(block.first_key)..=Offset(block.last_key)).next().is_some()
        };
        self.retain_in(has_any, |aborted| !markers.contains(&aborted.marker));
    }

    fn retain_in(
        &mut self,
        is_affected: impl Fn(&Block) -> bool,
        keep: impl Fn(&AbortedTxn) -> bool,
    ) {
        self.packed.edit(is_affected, |entries| entries.retain(&keep));
        self.newest.retain(&keep);
    }

    fn scan(
        &self,
        from: Offset,
        is_wanted: impl Fn(&Block) -> bool,
    ) -> impl Iterator<Item = AbortedTxn> {
        let newest = self.newest.iter().copied().filter(move |aborted| aborted.marker >= from);
        self.packed.scan(from.0, is_wanted).chain(newest)
    }
}

impl Entry for AbortedTxn {
    const ZERO: AbortedTxn = AbortedTxn {
        producer_id: 0,
        first_offset: Offset(0),
        marker: Offset(0),
        stable: Offset(0),
    };

    fn key(&self) -> i64 {
        self.marker.0
    }

    fn rank(&self) -> i64 {
        self.first_offset.0
    }

    fn pack(&self, previous: &AbortedTxn, out: &mut Vec<u8>) {
        put_delta(out, self.marker.0, previous.marker.0);
        put_delta(out, self.producer_id, previous.producer_id);
        put_delta(out, self.first_offset.0, self.marker.0);
        put_delta(out, self.stable.0, previous.stable.0);
    }

    fn unpack(previous: &AbortedTxn, bytes: &mut &[u8]) -> Option<AbortedTxn> {
        let marker = Offset(take_delta(bytes, previous.marker.0)?);
        let producer_id = take_delta(bytes, previous.producer_id)?;
        let first = Offset(take_delta(bytes, marker.0)?);
        let stable = Offset(take_delta(bytes, previous.stable.0)?);
        Some(AbortedTxn { producer_id, first_offset: first, marker, stable })
    }
}

impl AbortedTxn {
    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        [self.producer_id, self.first_offset.0, self.marker.0, self.stable.0]
            .into_iter()
            .for_each(|it| out.put_i64(it));
    }

    pub(crate) fn decode(bytes: &mut &[u8]) -> Result<AbortedTxn, TryGetError> {
        Ok(AbortedTxn {
            producer_id: bytes.try_get_i64()?,
            first_offset: Offset(bytes.try_get_i64()?),
            marker: Offset(bytes.try_get_i64()?),
            stable: Offset(bytes.try_get_i64()?),
        })
    }
}
