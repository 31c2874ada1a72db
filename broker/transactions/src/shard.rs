//! The transactional ids of one partition of `__transaction_state`.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use millrace_ids::{Moment, PartitionId};

use crate::TransactionError::{
    self, InvalidProducerIdMapping, OutOfProducerIds, OverBudget, PartitionNotAdded,
};
use crate::transaction::LAST_EPOCH;
use crate::{
    ProducerIdAndEpoch, RecordError, TransactionContext, TransactionMetadata, TransactionState,
};

const EXPIRY_INTERVAL: Duration = Duration::from_secs(600);
/// Estimates of memory, which include the allocator's overhead and the unused slots of B-tree nodes.
const ID_BYTES: usize = 512;
const PARTITION_BYTES: usize = 64;
/// Every id reserves the memory for a transaction of this many partitions.
const MIN_RESERVED_PARTITIONS: usize = 16;

/// A method calls its `new_id` for an unused producer id: for a new transactional id, or when epochs
/// run out.
#[derive(Debug, Default)]
pub struct TransactionCoordinator {
    entries: BTreeMap<String, Entry>,
    deadlines: BTreeSet<(Moment, String)>,
    expiry_due: Moment,
    /// The sum of the entries' sizes.
    size_bytes: usize,
    effects: VecDeque<Effect>,
}

/// One transactional id, with what is not stored about it.
#[derive(Debug)]
struct Entry {
    transaction: TransactionMetadata,
    /// When the open transaction times out.
    deadline: Option<Moment>,
    /// The most partitions that one of its transactions has had. Their memory stays reserved, so
    /// that the producer can go on as before while the budget is used up.
    reserved_partitions: usize,
    /// Later records of this id may be lost, so partitions may know a higher epoch of its producer.
    may_lack_epochs: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Effect {
    /// Append a record with this key and value, or a tombstone.
    Store(String, Option<Vec<u8>>),
    /// Once what is stored is committed, write the markers and call [`TransactionCoordinator::handle_markers_written`].
    WriteMarkers(PendingMarkers),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PendingMarkers {
    pub transactional_id: String,
    pub producer: ProducerIdAndEpoch,
    pub is_commit: bool,
    /// The producer's epoch is above that of every batch of the transaction.
    pub bumps_epoch: bool,
    pub partitions: BTreeSet<PartitionId>,
}

impl TransactionCoordinator {
    /// Takes the partition's records in order, before any request. It keeps all of them, whatever
    /// the budget.
    pub fn replay(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<(), RecordError> {
        let id = str::from_utf8(key).map_err(|_| RecordError::Malformed)?;
        let transaction = value.map(TransactionMetadata::decode).transpose()?;
        let replaced = self.entries.remove(id);
        self.size_bytes -= replaced.as_ref().map_or(0, |entry| entry.size_bytes(id));
        if let Some(transaction) = transaction {
            self.insert(id, transaction, replaced.map_or(0, |entry| entry.reserved_partitions));
        }
        Ok(())
    }

    /// The partition may have lost records after those that have been replayed so far.
    pub fn replay_truncation(&mut self) {
        self.entries.values_mut().for_each(|entry| entry.may_lack_epochs = true);
    }

    /// Takes up what the last leader left unfinished.
    pub fn handle_loaded(&mut self, context: TransactionContext) {
        for (id, Entry { transaction, deadline, .. }) in &mut self.entries {
            *deadline = transaction.time_left(context.time.earliest).map(|left| context.now + left);
            self.deadlines.extend(deadline.map(|at| (at, id.clone())));
            self.effects.extend(ending(id, transaction).map(Effect::WriteMarkers));
        }
    }

    pub fn poll_effect(&mut self) -> Option<Effect> {
        self.effects.pop_front()
    }

    /// An estimate of the memory that the ids take.
    pub fn size_bytes(&self) -> usize {
        self.size_bytes
    }

    pub fn next_timer(&self) -> Moment {
        self.deadlines.first().map_or(self.expiry_due, |(at, _)| self.expiry_due.min(*at))
    }

    /// Aborts what has timed out, and forgets the ids that have been idle for `id_life`.
    pub fn handle_timer(
        &mut self,
        context: TransactionContext,
        id_life: Duration,
        mut new_id: impl FnMut() -> Option<i64>,
    ) {
        let TransactionContext { now, time, .. } = context;
        while let Some((_, id)) = self.deadlines.first().filter(|(at, _)| *at <= now).cloned()
            && let Ok(spare_id) = self.spare_for(&id, &mut new_id)
        {
            tracing::info!(id, "aborting a transaction that has timed out");
            self.change(&id, context, |it| it.end_with_bump(false, spare_id));
        }
        if self.expiry_due <= now {
            self.expiry_due = now + EXPIRY_INTERVAL.min(id_life / 4);
            let is_over = |_: &String, Entry { transaction, .. }: &mut Entry| {
                let idle_ms = time.earliest.0.saturating_sub(transaction.updated.0);
                matches!(
                    transaction.state,
                    TransactionState::Empty | TransactionState::Complete { .. }
                ) && idle_ms >= id_life.as_millis() as i64
            };
            for (id, entry) in self.entries.extract_if(.., is_over) {
                self.size_bytes -= entry.size_bytes(&id);
                self.effects.push_back(Effect::Store(id, None));
            }
        }
    }

    pub fn handle_init_producer_id(
        &mut self,
        id: &str,
        stated: Option<ProducerIdAndEpoch>,
        timeout_ms: i32,
        new_id: impl FnOnce() -> Option<i64>,
        context: TransactionContext,
    ) -> Result<ProducerIdAndEpoch, TransactionError> {
        if !context.admits_new && self.get(id).is_none() {
            return Err(OverBudget);
        }
        // The next epoch might be one that partitions have seen already, or one that they reject.
        if let Some(entry) = self.entries.get_mut(id)
            && entry.may_lack_epochs
            && stated.is_none()
            && matches!(
                entry.transaction.state,
                TransactionState::Empty | TransactionState::Complete { .. }
            )
        {
            let renewed = TransactionMetadata::new(
                new_id().ok_or(OutOfProducerIds)?,
                timeout_ms,
                context.time.latest,
            );
            let producer = renewed.producer;
            entry.may_lack_epochs = false;
            self.change(id, context, |it| *it = renewed);
            return Ok(producer);
        }
        let spare_id = self.spare_for(id, new_id)?;
        self.change(id, context, |it| it.init(stated, timeout_ms, spare_id)).unwrap_or_else(|| {
            let transaction = TransactionMetadata::new(spare_id, timeout_ms, context.time.latest);
            let producer = transaction.producer;
            self.effects.push_back(Effect::Store(id.to_owned(), Some(transaction.encode())));
            self.insert(id, transaction, 0);
            Ok(producer)
        })
    }

    pub fn handle_add_partitions(
        &mut self,
        id: &str,
        from: ProducerIdAndEpoch,
        partitions: &[PartitionId],
        context: TransactionContext,
    ) -> Result<(), TransactionError> {
        let Entry { transaction, reserved_partitions, may_lack_epochs, .. } =
            self.entries.get_mut(id).ok_or(InvalidProducerIdMapping)?;
        transaction.check_writer(from)?;
        *may_lack_epochs = false;
        let new = partitions.iter().filter(|it| !transaction.partitions.contains(it));
        let count = transaction.partitions.len() + new.count();
        if count.saturating_sub(*reserved_partitions) * PARTITION_BYTES > context.free_bytes {
            return Err(OverBudget);
        }
        self.change(id, context, |it| it.add(from, partitions, context.time.latest))
            .unwrap_or(Err(InvalidProducerIdMapping))
    }

    /// Whether each partition is part of the producer's open transaction (KIP-890).
    pub fn verify_partitions(
        &self,
        id: &str,
        from: ProducerIdAndEpoch,
        partitions: &[PartitionId],
    ) -> Vec<Result<(), TransactionError>> {
        let verify = |partition| {
            let transaction = self.get(id).ok_or(InvalidProducerIdMapping)?;
            transaction.check_writer(from)?;
            transaction.partitions.contains(partition).then_some(()).ok_or(PartitionNotAdded)
        };
        partitions.iter().map(verify).collect()
    }

    /// Returns who the producer is from now on.
    pub fn handle_end_transaction(
        &mut self,
        id: &str,
        from: ProducerIdAndEpoch,
        commits: bool,
        bumps: bool,
        new_id: impl FnOnce() -> Option<i64>,
        context: TransactionContext,
    ) -> Result<ProducerIdAndEpoch, TransactionError> {
        let spare_id = self.spare_for(id, new_id)?;
        self.change(id, context, |it| it.end(from, commits, bumps, spare_id))
            .unwrap_or(Err(InvalidProducerIdMapping))
    }

    /// Whether these markers are still wanted.
    pub fn are_markers_pending(&self, wanted: &PendingMarkers) -> bool {
        self.get(&wanted.transactional_id)
            .and_then(|it| ending(&wanted.transactional_id, it))
            .as_ref()
            == Some(wanted)
    }

    /// Every marker is committed.
    pub fn handle_markers_written(&mut self, ending: &PendingMarkers, context: TransactionContext) {
        if self.are_markers_pending(ending) {
            self.change(&ending.transactional_id, context, |it| {
                (it.state, it.partitions) = (
                    TransactionState::Complete {
                        is_commit: ending.is_commit,
                        bumps_epoch: ending.bumps_epoch,
                    },
                    BTreeSet::new(),
                );
            });
        }
    }

    pub fn get(&self, id: &str) -> Option<&TransactionMetadata> {
        Some(&self.entries.get(id)?.transaction)
    }

    pub fn all(&self) -> impl Iterator<Item = (&String, &TransactionMetadata)> {
        self.entries.iter().map(|(id, entry)| (id, &entry.transaction))
    }

    fn insert(&mut self, id: &str, transaction: TransactionMetadata, reserved_partitions: usize) {
        let needed = transaction.partitions.len().max(MIN_RESERVED_PARTITIONS);
        let entry = Entry {
            transaction,
            deadline: None,
            may_lack_epochs: false,
            reserved_partitions: reserved_partitions.max(needed),
        };
        self.size_bytes += entry.size_bytes(id);
        self.entries.insert(id.to_owned(), entry);
    }

    /// Draws an id only if it may be needed: a broker's supply is finite.
    fn spare_for(
        &self,
        id: &str,
        new_id: impl FnOnce() -> Option<i64>,
    ) -> Result<i64, TransactionError> {
        let is_needed = self.get(id).is_none_or(|it| it.producer.epoch >= LAST_EPOCH);
        if is_needed { new_id().ok_or(OutOfProducerIds) } else { Ok(-1) }
    }

    /// Stores whatever `change` changes. `None` if there is no such id.
    fn change<T>(
        &mut self,
        id: &str,
        context: TransactionContext,
        change: impl FnOnce(&mut TransactionMetadata) -> T,
    ) -> Option<T> {
        let Entry { transaction, deadline, reserved_partitions, .. } = self.entries.get_mut(id)?;
        let before = transaction.clone();
        let outcome = change(transaction);
        if *transaction != before {
            transaction.updated = context.time.latest;
            if transaction.state != before.state {
                deadline.map(|at| self.deadlines.remove(&(at, id.to_owned())));
                *deadline =
                    transaction.time_left(context.time.latest).map(|left| context.now + left);
                self.deadlines.extend(deadline.map(|at| (at, id.to_owned())));
            }
            let growth = transaction.partitions.len().saturating_sub(*reserved_partitions);
            *reserved_partitions += growth;
            self.size_bytes += growth * PARTITION_BYTES;
            self.effects.push_back(Effect::Store(id.to_owned(), Some(transaction.encode())));
            self.effects.extend(ending(id, transaction).map(Effect::WriteMarkers));
        }
        Some(outcome)
    }
}

impl Entry {
    fn size_bytes(&self, id: &str) -> usize {
        ID_BYTES + 2 * id.len() + self.reserved_partitions * PARTITION_BYTES
    }
}

fn ending(id: &str, transaction: &TransactionMetadata) -> Option<PendingMarkers> {
    let TransactionState::Prepare {
        is_commit: commits,
        marker_producer: marked,
        bumps_epoch: bumps,
    } = transaction.state
    else {
        return None;
    };
    Some(PendingMarkers {
        transactional_id: id.to_owned(),
        producer: marked,
        is_commit: commits,
        bumps_epoch: bumps,
        partitions: transaction.partitions.clone(),
    })
}
