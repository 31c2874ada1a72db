//! The open and the aborted transactions of a log (KIP-98).

use std::collections::{BTreeMap, BTreeSet};

use bytes::{Buf, BufMut, TryGetError};
use millrace_ids::{Offset, Timestamp};
use millrace_kafka_wire::batch::{BatchHeader, TransactionMarker};

use super::table::{Block, Entry, Table, put_delta, take_delta};
use crate::error::LogError;
use crate::producer_memory::ProducerStateMemory;

/// The newest aborted transactions are packed once there are this many.
const MAX_UNPACKED_ABORTED: usize = 32;

/// The first offset of each open transaction. This follows from the batch headers alone.
#[derive(Clone, Debug, Default)]
pub(crate) struct OpenTransactions {
    /// This maps each producer id to the first offset of its open transaction.
    first_by_producer: BTreeMap<i64, Offset>,
    /// This is the inverse map, whose first key is the first unstable offset.
    producer_by_first: BTreeMap<Offset, i64>,
}

/// An aborted transaction, like an entry of Kafka's transaction index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AbortedTxn {
    pub producer_id: i64,
    pub first_offset: Offset,
    /// The transaction's abort marker is at this offset.
    pub marker_offset: Offset,
    /// This was the last stable offset after the marker. No transaction that ends later began below
    /// it.
    pub(crate) last_stable_offset: Offset,
}

/// The aborted transactions of a log, in the order of their markers. Clones share most of the data.
///
/// A spilled block may turn out to be unreadable. No result may be acted on or stored until
/// [`AbortedIndex::check_readable`] has passed.
#[derive(Clone, Debug, Default)]
pub(crate) struct AbortedIndex {
    /// These are the older transactions, which may spill to disk.
    packed: Table<AbortedTxn>,
    /// These transactions follow the packed ones.
    ///
    /// Invariant: there are fewer than [`MAX_UNPACKED_ABORTED`].
    newest: Vec<AbortedTxn>,
}

/// What a log knows about one producer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProducerState {
    pub id: i64,
    pub epoch: i16,
    /// This is -1 if the producer has sent no batch in its current epoch.
    pub last_sequence: i32,
    pub last_timestamp: Timestamp,
    /// The producer's last batch or marker ends at this offset.
    pub end_offset: Offset,
    /// The oldest of the producer's remembered batches ends at this offset. It equals `end_offset`
    /// if no batch is remembered.
    pub oldest_end_offset: Offset,
    /// This is the coordinator epoch of the producer's last marker, or -1 if there was no marker.
    pub coordinator_epoch: i32,
    /// The producer's open transaction starts at this offset, if it has one.
    pub transaction_first_offset: Option<Offset>,
}

impl ProducerState {
    /// Returns a marker that aborts the producer's open transaction, and fences nobody.
    pub fn abort_marker(&self) -> TransactionMarker {
        TransactionMarker {
            producer_id: self.id,
            producer_epoch: self.epoch,
            is_commit: false,
            coordinator_epoch: self.coordinator_epoch.max(0),
        }
    }
}

impl OpenTransactions {
    pub(crate) fn record(&mut self, header: &BatchHeader) {
        if header.is_control() {
            if let Some(first_offset) = self.first_by_producer.remove(&header.producer_id) {
                self.producer_by_first.remove(&first_offset);
            }
        } else if header.is_transactional() && self.since(header.producer_id).is_none() {
            self.insert(header.producer_id, header.base_offset);
        }
    }

    pub(crate) fn insert(&mut self, producer_id: i64, first: Offset) {
        self.first_by_producer.insert(producer_id, first);
        self.producer_by_first.insert(first, producer_id);
    }

    /// Returns the first offset of the producer's open transaction.
    pub(crate) fn since(&self, producer_id: i64) -> Option<Offset> {
        self.first_by_producer.get(&producer_id).copied()
    }

    pub(crate) fn producer_ids(&self) -> impl Iterator<Item = i64> {
        self.first_by_producer.keys().copied()
    }

    pub(crate) fn count(&self) -> usize {
        self.first_by_producer.len()
    }

    /// Returns the first offset of the oldest open transaction.
    pub(crate) fn first(&self) -> Option<Offset> {
        self.producer_by_first.keys().next().copied()
    }
}

impl AbortedIndex {
    /// Charges the index to a memory budget, if it has none yet.
    pub(crate) fn attach(&mut self, memory: &ProducerStateMemory) {
        self.packed.attach(memory);
    }

    pub(crate) fn check_readable(&self) -> Result<(), LogError> {
        self.packed.check()
    }

    /// Adds transactions. Their markers must come after all markers in the index.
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

    /// Returns the transactions whose marker is at `from` or later.
    pub(crate) fn iter_from(&self, from: Offset) -> impl Iterator<Item = AbortedTxn> {
        self.scan(from, |_| true)
    }

    /// Returns the transactions that overlap the offsets `from..to`.
    pub(crate) fn overlapping(&self, from: Offset, to: Offset) -> Vec<AbortedTxn> {
        let mut found = Vec::new();
        for aborted in self.scan(from, |block| block.min_rank < to.0) {
            if aborted.first_offset < to {
                found.push(aborted);
            }
            if aborted.last_stable_offset >= to {
                break;
            }
        }
        found
    }

    /// Removes the transactions whose marker is at `end` or later.
    pub(crate) fn truncate(&mut self, end: Offset) {
        self.retain_in(|block| block.last_key >= end.0, |aborted| aborted.marker_offset < end);
    }

    /// Removes the transactions whose marker is before `start`.
    pub(crate) fn forget_below(&mut self, start: Offset) {
        self.retain_in(|block| block.first_key < start.0, |aborted| aborted.marker_offset >= start);
    }

    pub(crate) fn forget_markers(&mut self, markers: &BTreeSet<Offset>) {
        let has_any = |block: &Block| {
            markers.range(Offset(block.first_key)..=Offset(block.last_key)).next().is_some()
        };
        self.retain_in(has_any, |aborted| !markers.contains(&aborted.marker_offset));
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
        let newest =
            self.newest.iter().copied().filter(move |aborted| aborted.marker_offset >= from);
        self.packed.scan(from.0, is_wanted).chain(newest)
    }
}

impl Entry for AbortedTxn {
    const ZERO: AbortedTxn = AbortedTxn {
        producer_id: 0,
        first_offset: Offset(0),
        marker_offset: Offset(0),
        last_stable_offset: Offset(0),
    };

    fn key(&self) -> i64 {
        self.marker_offset.0
    }

    fn rank(&self) -> i64 {
        self.first_offset.0
    }

    fn pack(&self, previous: &AbortedTxn, out: &mut Vec<u8>) {
        put_delta(out, self.marker_offset.0, previous.marker_offset.0);
        put_delta(out, self.producer_id, previous.producer_id);
        put_delta(out, self.first_offset.0, self.marker_offset.0);
        put_delta(out, self.last_stable_offset.0, previous.last_stable_offset.0);
    }

    fn unpack(previous: &AbortedTxn, bytes: &mut &[u8]) -> Option<AbortedTxn> {
        let marker_offset = Offset(take_delta(bytes, previous.marker_offset.0)?);
        let producer_id = take_delta(bytes, previous.producer_id)?;
        let first_offset = Offset(take_delta(bytes, marker_offset.0)?);
        let last_stable_offset = Offset(take_delta(bytes, previous.last_stable_offset.0)?);
        Some(AbortedTxn { producer_id, first_offset, marker_offset, last_stable_offset })
    }
}

impl AbortedTxn {
    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        [self.producer_id, self.first_offset.0, self.marker_offset.0, self.last_stable_offset.0]
            .into_iter()
            .for_each(|field| out.put_i64(field));
    }

    pub(crate) fn decode(bytes: &mut &[u8]) -> Result<AbortedTxn, TryGetError> {
        Ok(AbortedTxn {
            producer_id: bytes.try_get_i64()?,
            first_offset: Offset(bytes.try_get_i64()?),
            marker_offset: Offset(bytes.try_get_i64()?),
            last_stable_offset: Offset(bytes.try_get_i64()?),
        })
    }
}
