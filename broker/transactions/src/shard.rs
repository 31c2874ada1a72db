//! The transactional ids of one partition of `__transaction_state`.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use millrace_cluster::{PartitionId, Timestamp};

use crate::TransactionError::{self, NotAdded, OutOfIds, UnknownProducer};
use crate::transaction::LAST_EPOCH;
use crate::{Malformed, Phase, Producer, Transaction};

const EXPIRY_INTERVAL: Duration = Duration::from_secs(600);

/// A method calls its `new_id` for an unused producer id: for a new transactional id, or when epochs
/// run out.
#[derive(Debug, Default)]
pub struct Shard {
    transactions: BTreeMap<String, Transaction>,
    deadlines: BTreeSet<(Timestamp, String)>,
    expiry_due: Timestamp,
    effects: VecDeque<Effect>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Effect {
    /// Append a record with this key and value, or a tombstone.
    Store(String, Option<Vec<u8>>),
    /// Once what is stored is committed, write the markers and call [`Shard::handle_marked`].
    Mark(Ending),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ending {
    pub id: String,
    pub producer: Producer,
    pub commits: bool,
    /// The producer's epoch is above that of every batch of the transaction.
    pub bumps: bool,
    pub partitions: BTreeSet<PartitionId>,
}

impl Shard {
    /// Takes the partition's records in order, before any request.
    pub fn replay(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<(), Malformed> {
        let id = str::from_utf8(key).map_err(|_| Malformed)?;
        match value.map(Transaction::decode).transpose()? {
            Some(transaction) => self.transactions.insert(id.to_owned(), transaction),
            None => self.transactions.remove(id),
        };
        Ok(())
    }

    /// Takes up what the last leader left unfinished.
    pub fn handle_loaded(&mut self) {
        for (id, transaction) in &self.transactions {
            self.deadlines.extend(transaction.deadline().map(|at| (at, id.clone())));
            self.effects.extend(ending(id, transaction).map(Effect::Mark));
        }
    }

    pub fn poll_effect(&mut self) -> Option<Effect> {
        self.effects.pop_front()
    }

    pub fn next_timer(&self) -> Timestamp {
        self.deadlines.first().map_or(self.expiry_due, |(at, _)| self.expiry_due.min(*at))
    }

    /// Aborts what has timed out, and forgets the ids that have been idle for `id_life`.
    pub fn handle_timer(
        &mut self,
        now: Timestamp,
        id_life: Duration,
        mut new_id: impl FnMut() -> Option<i64>,
    ) {
        while let Some((_, id)) = self.deadlines.first().filter(|(at, _)| *at <= now).cloned()
            && let Ok(spare_id) = self.spare_for(&id, &mut new_id)
        {
            tracing::info!(id, "aborting a transaction that has timed out");
            self.change(&id, now, |it| it.end_with_bump(false, spare_id));
        }
        if self.expiry_due <= now {
            self.expiry_due =
                Timestamp(now.0 + 1 + EXPIRY_INTERVAL.min(id_life / 4).as_millis() as i64);
            let is_over = |_: &String, it: &mut Transaction| {
                matches!(it.phase, Phase::Empty | Phase::Ended { .. })
                    && now.0 - it.updated.0 >= id_life.as_millis() as i64
            };
            self.effects.extend(
                self.transactions.extract_if(.., is_over).map(|(id, _)| Effect::Store(id, None)),
            );
        }
    }

    pub fn handle_init(
        &mut self,
        id: &str,
        stated: Option<Producer>,
        timeout_ms: i32,
        new_id: impl FnOnce() -> Option<i64>,
        now: Timestamp,
    ) -> Result<Producer, TransactionError> {
        let spare_id = self.spare_for(id, new_id)?;
        self.change(id, now, |it| it.init(stated, timeout_ms, spare_id)).unwrap_or_else(|| {
            let transaction = Transaction::new(spare_id, timeout_ms, now);
            self.effects.push_back(Effect::Store(id.to_owned(), Some(transaction.encode())));
            Ok(self.transactions.entry(id.to_owned()).or_insert(transaction).producer)
        })
    }

    pub fn handle_add(
        &mut self,
        id: &str,
        from: Producer,
        partitions: &[PartitionId],
        now: Timestamp,
    ) -> Result<(), TransactionError> {
        self.change(id, now, |it| it.add(from, partitions, now)).unwrap_or(Err(UnknownProducer))
    }

    /// Whether each partition is part of the producer's open transaction (KIP-890).
    pub fn verify(
        &self,
        id: &str,
        from: Producer,
        partitions: &[PartitionId],
    ) -> Vec<Result<(), TransactionError>> {
        let verify = |partition| {
            let transaction = self.get(id).ok_or(UnknownProducer)?;
            transaction.check_writer(from)?;
            transaction.partitions.contains(partition).then_some(()).ok_or(NotAdded)
        };
        partitions.iter().map(verify).collect()
    }

    /// Returns who the producer is from now on.
    pub fn handle_end(
        &mut self,
        id: &str,
        from: Producer,
        commits: bool,
        bumps: bool,
        new_id: impl FnOnce() -> Option<i64>,
        now: Timestamp,
    ) -> Result<Producer, TransactionError> {
        let spare_id = self.spare_for(id, new_id)?;
        self.change(id, now, |it| it.end(from, commits, bumps, spare_id))
            .unwrap_or(Err(UnknownProducer))
    }

    /// Whether these markers are still wanted.
    pub fn is_ending(&self, wanted: &Ending) -> bool {
        self.get(&wanted.id).and_then(|it| ending(&wanted.id, it)).as_ref() == Some(wanted)
    }

    /// Every marker is committed.
    pub fn handle_marked(&mut self, ending: &Ending, now: Timestamp) {
        if self.is_ending(ending) {
            self.change(&ending.id, now, |it| {
                (it.phase, it.partitions) =
                    (Phase::Ended { commits: ending.commits }, BTreeSet::new());
            });
        }
    }

    pub fn get(&self, id: &str) -> Option<&Transaction> {
        self.transactions.get(id)
    }

    pub fn all(&self) -> impl Iterator<Item = (&String, &Transaction)> {
        self.transactions.iter()
    }

    /// Draws an id only if it may be needed: a broker's supply is finite.
    fn spare_for(
        &self,
        id: &str,
        new_id: impl FnOnce() -> Option<i64>,
    ) -> Result<i64, TransactionError> {
        let is_needed = self.get(id).is_none_or(|it| it.producer.epoch >= LAST_EPOCH);
        if is_needed { new_id().ok_or(OutOfIds) } else { Ok(-1) }
    }

    /// Stores whatever `change` changes. `None` if there is no such id.
    fn change<T>(
        &mut self,
        id: &str,
        now: Timestamp,
        change: impl FnOnce(&mut Transaction) -> T,
    ) -> Option<T> {
        let transaction = self.transactions.get_mut(id)?;
        let before = transaction.clone();
        let outcome = change(transaction);
        if *transaction != before {
            transaction.updated = now;
            before.deadline().map(|at| self.deadlines.remove(&(at, id.to_owned())));
            self.deadlines.extend(transaction.deadline().map(|at| (at, id.to_owned())));
            self.effects.push_back(Effect::Store(id.to_owned(), Some(transaction.encode())));
            self.effects.extend(ending(id, transaction).map(Effect::Mark));
        }
        Some(outcome)
    }
}

fn ending(id: &str, transaction: &Transaction) -> Option<Ending> {
    let Phase::Ending { commits, marked, bumps } = transaction.phase else { return None };
    Some(Ending {
        id: id.to_owned(),
        producer: marked,
        commits,
        bumps,
        partitions: transaction.partitions.clone(),
    })
}
