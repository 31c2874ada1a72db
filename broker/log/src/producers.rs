//! The producer state that makes producers idempotent: each producer's epoch and last few batches
//! (KIP-98, KIP-360).
//!
//! A producer is forgotten only after a day without an append, never for lack of memory. Active
//! producers are *unpacked*, in a map. The others are *packed* into delta-encoded blocks, which
//! spill to disk when they exceed the memory budget.

mod entry;
mod file;
mod prefix;
mod table;
mod transactions;
mod view;

use std::borrow::Cow;
use std::collections::BTreeMap;

use millrace_ids::{Offset, Timestamp};
use millrace_kafka_wire::batch::BatchHeader;

pub(crate) use file::{SNAPSHOT_MAGIC, StateFile, StateReader};
pub(crate) use transactions::AbortedIndex;
pub use transactions::{AbortedTxn, ProducerState};
pub(crate) use view::ProducerView;

use crate::error::{AppendError, LogError};
use crate::producer_memory::{ProducerStateMemory, Reservation};
use entry::{Producer, SentBatch, UNKNOWN_TIME};
use table::{Entry, MAX_BLOCK_ENTRIES, Table};
use transactions::OpenTransactions;

/// Kafka's `producer.id.expiration.ms`.
const EXPIRY_MS: i64 = 24 * 60 * 60 * 1000;
/// A producer that has not appended for this long is packed.
const IDLE_MS: i64 = 60 * 1000;
/// The memory that an unpacked producer uses, including its map entry.
const UNPACKED_BYTES: usize = 256;
/// The memory that an open transaction uses, including its map entries.
const OPEN_BYTES: usize = 64;
/// A log may keep this many producers unpacked even when memory is exhausted, so that not every
/// batch repacks a block.
const MIN_UNPACKED: usize = 8;
/// After this many producers have been unpacked, those that have written only once are packed.
const MIN_SWEEP_ARRIVALS: usize = 128;

/// The state of all producers of one log.
///
/// A spilled block may turn out to be unreadable. No result may be acted on or stored until
/// [`Producers::check_readable`] has passed.
#[derive(Clone, Debug, Default)]
pub(crate) struct Producers {
    /// These are the active producers. An entry here overrides a packed entry with the same id.
    ///
    /// Invariant: a producer with an open transaction is always here, so that no disk failure can
    /// hide it. Read-only copies are exempt.
    unpacked: BTreeMap<i64, Box<Producer>>,
    /// These are the idle producers.
    packed: Table<Producer>,
    /// This accounts for the memory of `unpacked` and `open`.
    reservation: Reservation,
    /// This many producers have been unpacked since the last sweep.
    arrivals: usize,
    /// No producer's last batch ends after this offset.
    last_end: Offset,
    /// These transactions are open.
    pub(crate) open: OpenTransactions,
}

impl Producers {
    pub(crate) fn with_memory(memory: &ProducerStateMemory) -> Producers {
        let mut producers = Producers::default();
        producers.attach(memory);
        producers
    }

    /// Charges the producers to a memory budget, if they have none yet.
    pub(crate) fn attach(&mut self, memory: &ProducerStateMemory) {
        if self.packed.attach(memory) {
            self.reservation = Reservation::new(memory, 0);
            self.update_reservation();
        }
    }

    pub(crate) fn check_readable(&self) -> Result<(), LogError> {
        self.packed.check()
    }

    /// Checks the batch's producer epoch and sequence number. If the batch is a duplicate, this
    /// returns its original.
    pub(crate) fn check(&self, header: &BatchHeader) -> Result<Option<SentBatch>, AppendError> {
        let producer_id = header.producer_id;
        let producer = self.get(producer_id);
        self.check_readable()?;
        // An unknown producer may have expired, so it may start at any sequence number.
        let Some(producer) = producer else { return Ok(None) };
        if header.producer_epoch < producer.epoch {
            return Err(AppendError::StaleProducerEpoch {
                producer_id,
                current: producer.epoch,
                received: header.producer_epoch,
            });
        }
        if !header.is_transactional() && self.open.since(producer_id).is_some() {
            return Err(AppendError::OutsideTransaction(producer_id));
        }
        if header.base_sequence < 0 {
            // The broker itself wrote this batch. It is a marker, or a transaction's offset commit.
            return Ok(None);
        }
        let mut expected = 0;
        if header.producer_epoch == producer.epoch {
            let sequences = (header.base_sequence, header.last_sequence());
            let is_same =
                |sent: &&SentBatch| (sent.first_sequence, sent.last_sequence) == sequences;
            if let Some(original) = producer.batches().iter().find(is_same) {
                return Ok(Some(*original));
            }
            expected = producer.next_sequence();
        }
        let received = header.base_sequence;
        if received != expected {
            return Err(AppendError::OutOfOrderSequence { producer_id, expected, received });
        }
        Ok(None)
    }

    /// Records a batch that is in the log. The leader has validated the batch, so it is not checked
    /// again.
    pub(crate) fn record(&mut self, header: &BatchHeader, now: Option<Timestamp>) {
        if !header.has_producer_id() {
            return;
        }
        self.open.record(header);
        self.last_end = self.last_end.max(header.end_offset());
        if let Some(producer) = self.unpacked.get_mut(&header.producer_id) {
            producer.record(header, now);
            return;
        }
        let id = header.producer_id;
        let mut producer = self.packed.get(id).unwrap_or(Producer::new(id));
        producer.record(header, now);
        self.pack_if_needed();
        self.unpacked.insert(id, Box::new(producer));
        self.update_reservation();
    }

    /// Sets a producer's coordinator epoch. Call this right after [`Producers::record`] of its
    /// marker.
    pub(crate) fn set_coordinator_epoch(&mut self, id: i64, epoch: i32) {
        if let Some(producer) = self.unpacked.get_mut(&id) {
            producer.coordinator_epoch = epoch;
        }
    }

    /// Gives a time to the replayed producers, which have none. `latest` must not be earlier than
    /// the real time.
    pub(crate) fn set_missing_times(&mut self, latest: Timestamp) {
        let set_time = |producer: &mut Producer| _ = producer.seen_at.get_or_insert(latest);
        self.unpacked.values_mut().for_each(|producer| set_time(producer));
        self.packed.edit(
            |block| block.min_rank == UNKNOWN_TIME,
            |producers| producers.iter_mut().for_each(set_time),
        );
    }

    /// Packs the idle producers, and forgets those that have expired and have no open transaction.
    /// `earliest` must not be later than the real time.
    pub(crate) fn expire(&mut self, earliest: Timestamp) {
        let is_idle_for = |idle_ms: i64, rank: i64| {
            rank != UNKNOWN_TIME && earliest.0.saturating_sub(rank) >= idle_ms
        };
        let is_exhausted = self.packed.memory().is_exhausted();
        self.pack(|producer| is_exhausted || is_idle_for(IDLE_MS, producer.rank()));
        let open = &self.open;
        let stays = |producer: &Producer| {
            !is_idle_for(EXPIRY_MS, producer.rank()) || open.since(producer.id).is_some()
        };
        self.packed.edit(
            |block| is_idle_for(EXPIRY_MS, block.min_rank),
            |producers| producers.retain(stays),
        );
    }

    pub(crate) fn describe(&self, id: i64) -> Option<ProducerState> {
        self.get(id).map(|producer| self.state_of(&producer))
    }

    /// Returns every producer, in no particular order.
    pub(crate) fn describe_all(&self) -> impl Iterator<Item = ProducerState> {
        let packed =
            self.packed.iter().filter(|producer| !self.unpacked.contains_key(&producer.id));
        let unpacked = self.unpacked.values().map(|producer| **producer);
        packed.chain(unpacked).map(|producer| self.state_of(&producer))
    }

    /// Whether the producer is known. This is also true if spilled state is unreadable, so that the
    /// append then fails with the real cause.
    pub(crate) fn knows(&self, id: i64) -> bool {
        self.get(id).is_some() || self.check_readable().is_err()
    }

    /// Whether any producer may have a batch that ends after `end`.
    pub(crate) fn any_after(&self, end: Offset) -> bool {
        !self.is_empty() && self.last_end > end
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.unpacked.is_empty() && self.packed.is_empty()
    }

    fn get(&self, id: i64) -> Option<Cow<'_, Producer>> {
        match self.unpacked.get(&id) {
            Some(producer) => Some(Cow::Borrowed(producer)),
            None => self.packed.get(id).map(Cow::Owned),
        }
    }

    fn state_of(&self, producer: &Producer) -> ProducerState {
        let Producer { id, epoch, end_offset, seen_at, coordinator_epoch, .. } = *producer;
        let batches = producer.batches();
        let sent_last = batches
            .last()
            .filter(|sent| sent.end_offset == end_offset)
            .map(|sent| sent.max_timestamp);
        ProducerState {
            id,
            epoch,
            end_offset,
            oldest_end_offset: batches.first().map_or(end_offset, |sent| sent.end_offset),
            coordinator_epoch,
            last_sequence: batches.last().map_or(-1, |sent| sent.last_sequence),
            last_timestamp: sent_last.or(seen_at).unwrap_or(Timestamp(-1)),
            transaction_first_offset: self.open.since(id),
        }
    }

    /// Packs producers if that is due. Call this before unpacking another producer.
    fn pack_if_needed(&mut self) {
        self.arrivals += 1;
        if self.unpacked.len() >= MIN_UNPACKED + self.open.count()
            && self.packed.memory().is_exhausted()
        {
            self.pack(|_| true);
        } else if self.arrivals >= MIN_SWEEP_ARRIVALS.max(self.unpacked.len() / 2) {
            self.arrivals = 0;
            self.pack(|producer| producer.batches().len() <= 1);
        }
    }

    fn pack(&mut self, is_selected: impl Fn(&Producer) -> bool) {
        let is_closed = |id| self.open.since(id).is_none();
        let selected =
            self.unpacked.extract_if(.., |&id, producer| is_selected(producer) && is_closed(id));
        upsert_all(&mut self.packed, selected.map(|(_, producer)| *producer));
        self.update_reservation();
    }

    /// Unpacks the producers with an open transaction, which makes a fully packed copy usable by a
    /// log.
    fn unpack_open(&mut self) {
        for producer in self.open.producer_ids().filter_map(|id| self.packed.get(id)) {
            self.unpacked.insert(producer.id, Box::new(producer));
        }
        self.update_reservation();
    }

    /// Returns a read-only copy in which every producer is packed, so that it uses little memory of
    /// its own.
    pub(crate) fn packed_copy(&self) -> Producers {
        let mut packed = self.packed.clone();
        upsert_all(&mut packed, self.unpacked.values().map(|producer| **producer));
        let reservation = Reservation::new(packed.memory(), self.open.count() * OPEN_BYTES);
        Producers {
            unpacked: BTreeMap::new(),
            packed,
            reservation,
            arrivals: 0,
            last_end: self.last_end,
            open: self.open.clone(),
        }
    }

    fn update_reservation(&mut self) {
        let size_bytes = self.unpacked.len() * UNPACKED_BYTES + self.open.count() * OPEN_BYTES;
        self.reservation.resize(size_bytes);
    }
}

/// Inserts or replaces producers, one block at a time. They must be in id order.
fn upsert_all(table: &mut Table<Producer>, mut producers: impl Iterator<Item = Producer>) {
    loop {
        let block: Vec<_> = producers.by_ref().take(MAX_BLOCK_ENTRIES).collect();
        if block.is_empty() {
            return;
        }
        table.upsert(&block);
    }
}
