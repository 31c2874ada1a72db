//! What makes producers idempotent: each one's epoch and last few batches (KIP-98, KIP-360).
//!
//! A producer is forgotten only after a day of silence, never for lack of memory. Those that are
//! writing are in a map. The others are packed into blocks, which spill to disk beyond a budget.

mod entry;
mod file;
mod memory;
pub(crate) mod table;
mod view;

use std::borrow::Cow;
use std::collections::BTreeMap;

use millrace_ids::{Offset, Timestamp};
use millrace_kafka_wire::batch::BatchHeader;

pub(crate) use file::{StateFile, StateReader};
pub use memory::{ProducerStateMemory, SpillFile};
pub(crate) use view::ProducerView;

use crate::encoding::Encoder;
use crate::error::{AppendError, LogError};
use crate::transactions::{AbortedIndex, Open, ProducerState};
use entry::{Producer, SentBatch, UNDATED};
use memory::Reservation;
use table::{Entry, MAX_BLOCK_ENTRIES, Table};

pub(crate) const SNAPSHOT_MAGIC: [u8; 4] = *b"MRPS";
/// Kafka's `producer.id.expiration.ms`.
const EXPIRY_MS: i64 = 24 * 60 * 60 * 1000;
/// A producer that has been silent for this long is packed.
const IDLE_MS: i64 = 60 * 1000;
/// What an unpacked producer and an open transaction take, with their places in the maps.
const UNPACKED_BYTES: usize = 256;
const OPEN_BYTES: usize = 64;
/// A log may keep this many unpacked however short memory is, so that not every batch packs a block.
const MIN_UNPACKED: usize = 8;
/// After this many new producers, those that have written only once are packed.
const MIN_SWEEP_ARRIVALS: usize = 128;

/// A spilled block may turn out to be unreadable. Nothing may be acted on, or stored, until
/// [`Producers::check_readable`] has passed.
#[derive(Clone, Debug, Default)]
pub(crate) struct Producers {
    /// An entry here is newer than a packed one with the same id. A producer with a transaction open
    /// is always here, so that no failure of the disk can hide it.
    unpacked: BTreeMap<i64, Box<Producer>>,
    packed: Table<Producer>,
    reservation: Reservation,
    /// How many producers have been unpacked since the last sweep.
    arrivals: usize,
    /// No producer's last batch ends after this.
    last_end: Offset,
    pub(crate) open: Open,
}

impl Producers {
    pub(crate) fn within(memory: &ProducerStateMemory) -> Producers {
        let mut producers = Producers::default();
        producers.attach(memory);
        producers
    }

    /// Puts producers that have no budget yet under this one.
    pub(crate) fn attach(&mut self, memory: &ProducerStateMemory) {
        if self.packed.attach(memory) {
            self.reservation = Reservation::new(memory, 0);
            self.account();
        }
    }

    pub(crate) fn check_readable(&self) -> Result<(), LogError> {
        self.packed.check()
    }

    /// Whether the batch may be appended; or its original, if it is a retry.
    pub(crate) fn check(&self, header: &BatchHeader) -> Result<Option<SentBatch>, AppendError> {
        let producer_id = header.producer_id;
        let producer = self.get(producer_id);
        self.check_readable()?;
        // An unknown producer may have been forgotten, so it may start anywhere.
        let Some(producer) = producer else { return Ok(None) };
        if header.producer_epoch < producer.epoch {
            let (current, received) = (producer.epoch, header.producer_epoch);
            return Err(AppendError::StaleProducerEpoch { producer_id, current, received });
        }
        if !header.is_transactional() && self.open.since(producer_id).is_some() {
            return Err(AppendError::OutsideTransaction(producer_id));
        } else if header.base_sequence < 0 {
            // The broker's own: a marker, or a transaction's offsets.
            return Ok(None);
        }
        let mut expected = 0;
        if header.producer_epoch == producer.epoch {
            let sequences = (header.base_sequence, header.last_sequence());
            let same = |sent: &&SentBatch| (sent.first_sequence, sent.last_sequence) == sequences;
            if let Some(original) = producer.batches().iter().find(same) {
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

    /// Notes a batch that is in the log. Its leader has checked it, so it is believed.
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
        self.make_room();
        self.unpacked.insert(id, Box::new(producer));
        self.account();
    }

    /// Follows the [`Producers::record`] of a marker.
    pub(crate) fn note_coordinator(&mut self, id: i64, epoch: i32) {
        if let Some(producer) = self.unpacked.get_mut(&id) {
            producer.coordinator_epoch = epoch;
        }
    }

    /// Gives a time to the producers that were replayed. It must not be too early.
    pub(crate) fn date_undated(&mut self, latest: Timestamp) {
        let date = |producer: &mut Producer| _ = producer.seen_at.get_or_insert(latest);
        self.unpacked.values_mut().for_each(|producer| date(producer));
        self.packed.edit(|block| block.least_rank == UNDATED, |all| all.iter_mut().for_each(date));
    }

    /// Packs the idle producers, and forgets those that have expired and have no transaction open.
    /// The time must not be too late.
    pub(crate) fn expire(&mut self, earliest: Timestamp) {
        let is_silent_for = |silence_ms: i64, rank: i64| {
            rank != UNDATED && earliest.0.saturating_sub(rank) >= silence_ms
        };
        let is_short = self.packed.memory().is_short();
        self.pack(|producer| is_short || is_silent_for(IDLE_MS, producer.rank()));
        let open = &self.open;
        let stays = |producer: &Producer| {
            !is_silent_for(EXPIRY_MS, producer.rank()) || open.since(producer.id).is_some()
        };
        self.packed
            .edit(|block| is_silent_for(EXPIRY_MS, block.least_rank), |all| all.retain(stays));
    }

    pub(crate) fn describe(&self, id: i64) -> Option<ProducerState> {
        self.get(id).map(|producer| self.state_of(&producer))
    }

    /// In no particular order.
    pub(crate) fn describe_all(&self) -> impl Iterator<Item = ProducerState> {
        let packed =
            self.packed.iter().filter(|producer| !self.unpacked.contains_key(&producer.id));
        let unpacked = self.unpacked.values().map(|producer| **producer);
        packed.chain(unpacked).map(|producer| self.state_of(&producer))
    }

    /// Also true if that cannot be told, so that the append fails for its real cause.
    pub(crate) fn knows(&self, id: i64) -> bool {
        self.get(id).is_some() || self.check_readable().is_err()
    }

    pub(crate) fn any_after(&self, end: Offset) -> bool {
        !self.is_empty() && self.last_end > end
    }

    /// The content of a snapshot file, unless there is nothing to put in one.
    pub(crate) fn snapshot_file(&self) -> Option<StateFile> {
        if self.is_empty() && self.check_readable().is_ok() {
            return None;
        }
        let envelope = Encoder::new(SNAPSHOT_MAGIC).finish();
        Some(StateFile::new(envelope, self, &AbortedIndex::default()))
    }

    fn is_empty(&self) -> bool {
        self.unpacked.is_empty() && self.packed.is_empty()
    }

    fn get(&self, id: i64) -> Option<Cow<'_, Producer>> {
        match self.unpacked.get(&id) {
            Some(producer) => Some(Cow::Borrowed(producer)),
            None => self.packed.get(id).map(Cow::Owned),
        }
    }

    fn state_of(&self, producer: &Producer) -> ProducerState {
        let Producer { id, epoch, end, seen_at, coordinator_epoch, .. } = *producer;
        let batches = producer.batches();
        let sent_last =
            batches.last().filter(|sent| sent.end == end).map(|sent| sent.max_timestamp);
        ProducerState {
            id,
            epoch,
            end_offset: end,
            oldest_end_offset: batches.first().map_or(end, |sent| sent.end),
            coordinator_epoch,
            last_sequence: batches.last().map_or(-1, |sent| sent.last_sequence),
            last_timestamp: sent_last.or(seen_at).unwrap_or(Timestamp(-1)),
            transaction_first_offset: self.open.since(id),
        }
    }

    /// Precedes the unpacking of one more producer.
    fn make_room(&mut self) {
        self.arrivals += 1;
        if self.unpacked.len() >= MIN_UNPACKED + self.open.count()
            && self.packed.memory().is_short()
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
        self.account();
    }

    /// Makes producers that are all packed fit for a log.
    fn unpack_open(&mut self) {
        for producer in self.open.producer_ids().filter_map(|id| self.packed.get(id)) {
            self.unpacked.insert(producer.id, Box::new(producer));
        }
        self.account();
    }

    /// A copy that is all packed, and so takes little memory of its own. It is only for reading.
    fn packed_copy(&self) -> Producers {
        let mut packed = self.packed.clone();
        upsert_all(&mut packed, self.unpacked.values().map(|producer| **producer));
        let reservation = Reservation::new(packed.memory(), self.open.count() * OPEN_BYTES);
        let (last_end, open) = (self.last_end, self.open.clone());
        Producers { unpacked: BTreeMap::new(), packed, reservation, arrivals: 0, last_end, open }
    }

    fn account(&mut self) {
        let size_bytes = self.unpacked.len() * UNPACKED_BYTES + self.open.count() * OPEN_BYTES;
        self.reservation.resize(size_bytes);
    }
}

/// Takes producers in the order of their ids, a block's worth at a time.
fn upsert_all(table: &mut Table<Producer>, mut producers: impl Iterator<Item = Producer>) {
    loop {
        let some: Vec<_> = producers.by_ref().take(MAX_BLOCK_ENTRIES).collect();
        if some.is_empty() {
            return;
        }
        table.upsert(&some);
    }
}
