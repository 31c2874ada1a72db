//! The transaction coordinator of one partition of `__transaction_state`.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use millrace_ids::{Moment, PartitionId, Timestamp};

use crate::TransactionError::{
    self, InvalidProducerIdMapping, OutOfProducerIds, OverBudget, PartitionNotAdded,
};
use crate::metadata::MAX_PRODUCER_EPOCH;
use crate::{
    ProducerIdAndEpoch, RecordError, TransactionContext, TransactionMetadata, TransactionState,
};

/// The longest time between two checks for expired transactional ids.
const EXPIRATION_CHECK_INTERVAL: Duration = Duration::from_secs(600);
/// The estimated memory of one transactional id. Like the next estimate, it includes the
/// allocator's overhead and the unused slots of B-tree nodes.
const ID_BYTES: usize = 512;
/// The estimated memory of one partition in a transaction.
const PARTITION_BYTES: usize = 64;
/// Every transactional id reserves the memory for a transaction of this many partitions.
const MIN_RESERVED_PARTITIONS: usize = 16;
/// Stands in for a spare producer id where the producer's epochs cannot run out.
const NO_PRODUCER_ID: i64 = -1;

/// The transactional ids of one partition of `__transaction_state`, and their transactions.
///
/// Some methods take a function `next_producer_id`, which allocates an unused producer id. They
/// call it only for a new transactional id, after a loss of records, or when a producer's epochs
/// run out.
#[derive(Debug, Default)]
pub struct TransactionCoordinator {
    /// The state of each transactional id.
    entries: BTreeMap<String, Entry>,
    /// The transaction timeouts, the earliest first.
    ///
    /// Invariant: it holds exactly the `deadline` of each entry that has one.
    deadlines: BTreeSet<(Moment, String)>,
    /// The time of the next check for expired transactional ids.
    next_expiration_check: Moment,
    /// The estimated memory of all entries.
    ///
    /// Invariant: it is the sum of the entries' sizes.
    size_bytes: usize,
    /// The effects that the caller has not polled yet, the oldest first.
    effects: VecDeque<Effect>,
    /// Whether the replay has passed a point at which the partition may have lost records.
    has_replayed_truncation: bool,
}

/// The state of one transactional id. Only `transaction` is stored.
#[derive(Debug)]
struct Entry {
    transaction: TransactionMetadata,
    /// The time at which the ongoing transaction times out.
    ///
    /// Invariant: it is `None` unless the state is `Ongoing`.
    deadline: Option<Moment>,
    /// The largest number of partitions that a transaction of this id has had. Their memory stays
    /// reserved, so that the producer can continue as before while the budget is used up.
    ///
    /// Invariant: it is at least the number of partitions in the current transaction.
    reserved_partitions: usize,
    /// Whether later records of this id may have been lost. If so, partitions may have seen a
    /// higher producer epoch than the one in `transaction`.
    may_lack_epochs: bool,
}

/// Work that the caller must carry out, in order.
#[derive(Debug, PartialEq, Eq)]
pub enum Effect {
    /// Append a record with this key and value. Without a value, the record is a tombstone.
    Store(String, Option<Vec<u8>>),
    /// Wait until the stored records are committed, write the markers, and then call
    /// [`TransactionCoordinator::handle_markers_written`].
    WriteMarkers(PendingMarkers),
}

/// The commit or abort markers that must be written to complete one transaction.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PendingMarkers {
    pub transactional_id: String,
    /// The producer id and epoch that the markers carry.
    pub producer: ProducerIdAndEpoch,
    pub is_commit: bool,
    /// Whether the markers' epoch is higher than the epoch of every batch of the transaction.
    pub bumps_epoch: bool,
    /// The partitions that each need a marker.
    pub partitions: BTreeSet<PartitionId>,
}

impl TransactionCoordinator {
    /// Loads one record. The caller replays all of the partition's records in order, before any
    /// other input. Every record is kept, even if that exceeds the memory budget.
    pub fn replay(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<(), RecordError> {
        let id = str::from_utf8(key).map_err(|_| RecordError::Malformed)?;
        let transaction = value.map(TransactionMetadata::decode).transpose()?;
        let replaced = self.entries.remove(id);
        self.size_bytes -= replaced.as_ref().map_or(0, |replaced| replaced.size_bytes(id));
        let Some(transaction) = transaction else { return Ok(()) };
        // Compaction may have removed the id's records from before the loss.
        let follows_loss = replaced.as_ref().map_or(self.has_replayed_truncation, |replaced| {
            replaced.may_lack_epochs && replaced.transaction.producer.id == transaction.producer.id
        });
        // A coordinator ends transactions by itself. Only a producer starts one, in its current epoch.
        let may_lack_epochs = follows_loss && transaction.state != TransactionState::Ongoing;
        let reserved_partitions = replaced.map_or(0, |replaced| replaced.reserved_partitions);
        self.insert(id, transaction, reserved_partitions).may_lack_epochs = may_lack_epochs;
        Ok(())
    }

    /// Notes that the partition may have lost the records that followed those replayed so far.
    pub fn replay_truncation(&mut self) {
        self.has_replayed_truncation = true;
        for entry in self.entries.values_mut() {
            entry.may_lack_epochs = true;
        }
    }

    /// Ends loading. It restarts the timeouts of ongoing transactions, and resumes writing the
    /// markers that the previous leader left unfinished.
    pub fn handle_loaded(&mut self, context: TransactionContext) {
        for (id, entry) in &mut self.entries {
            // A transaction from before a restore times out at once.
            let is_interrupted = entry.transaction.producer.id < context.first_producer_id;
            let time = if is_interrupted { Timestamp(i64::MAX) } else { context.time.earliest };
            entry.reset_deadline(id, &mut self.deadlines, context.now, time);
            if let Some(markers) = pending_markers(id, &entry.transaction) {
                self.effects.push_back(Effect::WriteMarkers(markers));
            }
        }
        self.check_invariants();
    }

    pub fn poll_effect(&mut self) -> Option<Effect> {
        self.effects.pop_front()
    }

    /// Returns the estimated memory of all transactional ids.
    pub fn size_bytes(&self) -> usize {
        self.size_bytes
    }

    /// Returns when to call [`TransactionCoordinator::handle_timer`].
    pub fn next_timer(&self) -> Moment {
        match self.deadlines.first() {
            Some((deadline, _)) => self.next_expiration_check.min(*deadline),
            None => self.next_expiration_check,
        }
    }

    /// Aborts the transactions that have timed out, and deletes the transactional ids that have
    /// been idle for `id_expiration`.
    pub fn handle_timer(
        &mut self,
        context: TransactionContext,
        id_expiration: Duration,
        mut next_producer_id: impl FnMut() -> Option<i64>,
    ) {
        while let Some((deadline, id)) = self.deadlines.first()
            && *deadline <= context.now
        {
            let id = id.clone();
            let Ok(spare_id) = self.spare_producer_id(&id, &mut next_producer_id) else { break };
            tracing::info!(id, "aborting a transaction that has timed out");
            self.update(&id, context, |transaction| {
                transaction.prepare_with_epoch_bump(false, spare_id)
            });
        }
        if self.next_expiration_check <= context.now {
            self.next_expiration_check =
                context.now + EXPIRATION_CHECK_INTERVAL.min(id_expiration / 4);
            self.expire_idle_ids(context.time.earliest, id_expiration);
        }
        self.check_invariants();
    }

    /// Handles InitProducerId. `expected` is the producer id and epoch in the request, if it has
    /// any.
    pub fn handle_init_producer_id(
        &mut self,
        id: &str,
        expected: Option<ProducerIdAndEpoch>,
        timeout_ms: i32,
        next_producer_id: impl FnOnce() -> Option<i64>,
        context: TransactionContext,
    ) -> Result<ProducerIdAndEpoch, TransactionError> {
        let Some(entry) = self.entries.get_mut(id) else {
            if !context.admits_new {
                return Err(OverBudget);
            }
            let producer_id = next_producer_id().ok_or(OutOfProducerIds)?;
            let transaction =
                TransactionMetadata::new(producer_id, timeout_ms, context.time.latest);
            let producer = transaction.producer;
            self.effects.push_back(Effect::Store(id.to_owned(), Some(transaction.encode())));
            self.insert(id, transaction, 0);
            return Ok(producer);
        };
        // After a loss, partitions may already have seen the next epoch, or may reject it as too
        // old. A new producer therefore gets a new producer id.
        let predates_restore = entry.transaction.producer.id < context.first_producer_id;
        let needs_new_id = predates_restore || (entry.may_lack_epochs && expected.is_none());
        if needs_new_id && entry.transaction.is_idle() {
            let producer_id = next_producer_id().ok_or(OutOfProducerIds)?;
            let renewed = TransactionMetadata::new(producer_id, timeout_ms, context.time.latest);
            let producer = renewed.producer;
            entry.may_lack_epochs = false;
            self.update(id, context, |transaction| *transaction = renewed);
            return Ok(producer);
        }
        let spare_id = self.spare_producer_id(id, next_producer_id)?;
        self.update(id, context, |transaction| {
            transaction.init_producer(expected, timeout_ms, spare_id)
        })
        .ok_or(InvalidProducerIdMapping)?
    }

    /// Handles AddPartitionsToTxn, which also starts a transaction if none is ongoing.
    pub fn handle_add_partitions(
        &mut self,
        id: &str,
        producer: ProducerIdAndEpoch,
        partitions: &[PartitionId],
        context: TransactionContext,
    ) -> Result<(), TransactionError> {
        check_not_restored(producer, context)?;
        let entry = self.entries.get_mut(id).ok_or(InvalidProducerIdMapping)?;
        entry.transaction.check_can_write(producer)?;
        // The producer has confirmed that the stored epoch is its current one.
        entry.may_lack_epochs = false;
        let current = &entry.transaction.partitions;
        let added = partitions.iter().filter(|partition| !current.contains(partition));
        let partition_count = current.len() + added.count();
        let growth_bytes =
            partition_count.saturating_sub(entry.reserved_partitions) * PARTITION_BYTES;
        if growth_bytes > context.free_bytes {
            return Err(OverBudget);
        }
        let now = context.time.latest;
        self.update(id, context, |transaction| {
            transaction.add_partitions(producer, partitions, now)
        })
        .ok_or(InvalidProducerIdMapping)?
    }

    /// Checks, for each partition, that it is part of the producer's ongoing transaction (KIP-890).
    pub fn verify_partitions(
        &self,
        id: &str,
        producer: ProducerIdAndEpoch,
        partitions: &[PartitionId],
    ) -> Vec<Result<(), TransactionError>> {
        let verify = |partition| {
            let transaction = self.get(id).ok_or(InvalidProducerIdMapping)?;
            transaction.check_can_write(producer)?;
            if !transaction.partitions.contains(partition) {
                return Err(PartitionNotAdded);
            }
            Ok(())
        };
        partitions.iter().map(verify).collect()
    }

    /// Handles EndTxn. Returns the producer id and epoch that the producer must use from now on.
    pub fn handle_end_transaction(
        &mut self,
        id: &str,
        producer: ProducerIdAndEpoch,
        is_commit: bool,
        bumps_epoch: bool,
        next_producer_id: impl FnOnce() -> Option<i64>,
        context: TransactionContext,
    ) -> Result<ProducerIdAndEpoch, TransactionError> {
        check_not_restored(producer, context)?;
        let spare_id = self.spare_producer_id(id, next_producer_id)?;
        self.update(id, context, |transaction| {
            transaction.end(producer, is_commit, bumps_epoch, spare_id)
        })
        .ok_or(InvalidProducerIdMapping)?
    }

    /// Whether the transaction still waits for exactly these markers.
    pub fn are_markers_pending(&self, markers: &PendingMarkers) -> bool {
        let id = &markers.transactional_id;
        let Some(transaction) = self.get(id) else { return false };
        pending_markers(id, transaction).as_ref() == Some(markers)
    }

    /// Completes the transaction, after all of its markers have been committed.
    pub fn handle_markers_written(
        &mut self,
        markers: &PendingMarkers,
        context: TransactionContext,
    ) {
        if !self.are_markers_pending(markers) {
            return;
        }
        let PendingMarkers { is_commit, bumps_epoch, .. } = *markers;
        self.update(&markers.transactional_id, context, |transaction| {
            transaction.state = TransactionState::Complete { is_commit, bumps_epoch };
            transaction.partitions.clear();
        });
    }

    pub fn get(&self, id: &str) -> Option<&TransactionMetadata> {
        Some(&self.entries.get(id)?.transaction)
    }

    pub fn all(&self) -> impl Iterator<Item = (&String, &TransactionMetadata)> {
        self.entries.iter().map(|(id, entry)| (id, &entry.transaction))
    }

    fn insert(
        &mut self,
        id: &str,
        transaction: TransactionMetadata,
        reserved_partitions: usize,
    ) -> &mut Entry {
        let needed_partitions = transaction.partitions.len().max(MIN_RESERVED_PARTITIONS);
        let entry = Entry {
            transaction,
            deadline: None,
            may_lack_epochs: false,
            reserved_partitions: reserved_partitions.max(needed_partitions),
        };
        self.size_bytes += entry.size_bytes(id);
        assert!(!self.entries.contains_key(id), "the transactional id {id:?} was inserted twice");
        self.entries.entry(id.to_owned()).or_insert(entry)
    }

    fn expire_idle_ids(&mut self, now: Timestamp, id_expiration: Duration) {
        let is_expired = |_: &String, Entry { transaction, .. }: &mut Entry| {
            let idle_ms = now.0.saturating_sub(transaction.last_update_timestamp.0);
            transaction.is_idle() && idle_ms >= id_expiration.as_millis() as i64
        };
        for (id, entry) in self.entries.extract_if(.., is_expired) {
            self.size_bytes -= entry.size_bytes(&id);
            self.effects.push_back(Effect::Store(id, None));
        }
    }

    /// Returns the producer id to switch to if the next epoch bump exhausts the producer's epochs.
    /// It allocates one only if that can happen, because a broker's supply of ids is finite.
    fn spare_producer_id(
        &self,
        id: &str,
        next_producer_id: impl FnOnce() -> Option<i64>,
    ) -> Result<i64, TransactionError> {
        match self.get(id) {
            Some(transaction) if transaction.producer.epoch < MAX_PRODUCER_EPOCH => {
                Ok(NO_PRODUCER_ID)
            }
            _ => next_producer_id().ok_or(OutOfProducerIds),
        }
    }

    /// Applies `change` to the metadata of a transactional id, and stores the result if it differs.
    /// Returns `None` if the id does not exist.
    fn update<T>(
        &mut self,
        id: &str,
        context: TransactionContext,
        change: impl FnOnce(&mut TransactionMetadata) -> T,
    ) -> Option<T> {
        let entry = self.entries.get_mut(id)?;
        let previous = entry.transaction.clone();
        let outcome = change(&mut entry.transaction);
        if entry.transaction == previous {
            return Some(outcome);
        }
        entry.transaction.assert_valid_transition_from(&previous);
        entry.transaction.last_update_timestamp = context.time.latest;
        if entry.transaction.state != previous.state {
            entry.reset_deadline(id, &mut self.deadlines, context.now, context.time.latest);
        }
        let growth = entry.transaction.partitions.len().saturating_sub(entry.reserved_partitions);
        entry.reserved_partitions += growth;
        self.size_bytes += growth * PARTITION_BYTES;
        self.effects.push_back(Effect::Store(id.to_owned(), Some(entry.transaction.encode())));
        if let Some(markers) = pending_markers(id, &entry.transaction) {
            self.effects.push_back(Effect::WriteMarkers(markers));
        }
        self.check_invariants();
        Some(outcome)
    }

    /// Checks the invariants of the fields, in debug builds. No stored record can violate them.
    fn check_invariants(&self) {
        if !cfg!(debug_assertions) {
            return;
        }
        let mut size_bytes = 0;
        let mut deadline_count = 0;
        for (id, entry) in &self.entries {
            size_bytes += entry.size_bytes(id);
            deadline_count += usize::from(entry.deadline.is_some());
            debug_assert!(
                entry.deadline.is_none() || entry.transaction.state == TransactionState::Ongoing,
                "{id:?} has a timeout without an ongoing transaction"
            );
            debug_assert!(
                entry.reserved_partitions >= entry.transaction.partitions.len(),
                "{id:?} has more partitions than it has reserved"
            );
        }
        debug_assert_eq!(self.size_bytes, size_bytes, "the size differs from the entries' sum");
        debug_assert_eq!(self.deadlines.len(), deadline_count, "a timeout is missing or stale");
        for (deadline, id) in &self.deadlines {
            let expected = self.entries.get(id).and_then(|entry| entry.deadline);
            debug_assert_eq!(Some(*deadline), expected, "the timeout of {id:?} is stale");
        }
    }
}

impl Entry {
    fn size_bytes(&self, id: &str) -> usize {
        ID_BYTES + 2 * id.len() + self.reserved_partitions * PARTITION_BYTES
    }

    /// Sets the deadline from the transaction's state, both here and in `deadlines`. `wall_clock`
    /// is the wall-clock time at `now`.
    fn reset_deadline(
        &mut self,
        id: &str,
        deadlines: &mut BTreeSet<(Moment, String)>,
        now: Moment,
        wall_clock: Timestamp,
    ) {
        if let Some(deadline) = self.deadline {
            deadlines.remove(&(deadline, id.to_owned()));
        }
        self.deadline = self.transaction.time_left(wall_clock).map(|time_left| now + time_left);
        if let Some(deadline) = self.deadline {
            deadlines.insert((deadline, id.to_owned()));
        }
    }
}

/// Fences a producer from before a restore.
fn check_not_restored(
    producer: ProducerIdAndEpoch,
    context: TransactionContext,
) -> Result<(), TransactionError> {
    if (0..context.first_producer_id).contains(&producer.id) {
        return Err(TransactionError::ProducerFenced);
    }
    Ok(())
}

/// Returns the markers that the transaction waits for, if it is in a `Prepare` state.
fn pending_markers(id: &str, transaction: &TransactionMetadata) -> Option<PendingMarkers> {
    let TransactionState::Prepare { is_commit, marker_producer, bumps_epoch } = transaction.state
    else {
        return None;
    };
    Some(PendingMarkers {
        transactional_id: id.to_owned(),
        producer: marker_producer,
        is_commit,
        bumps_epoch,
        partitions: transaction.partitions.clone(),
    })
}
