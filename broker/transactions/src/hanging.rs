//! Hanging transactions: those that are open in a partition, but that no transaction coordinator
//! will end.
//!
//! A transaction hangs only after data loss: either the partition lost its marker, or the
//! transaction coordinator lost its records.

use std::collections::BTreeMap;

use millrace_ids::PartitionId;

use crate::{ProducerIdAndEpoch, TransactionCoordinator, TransactionMetadata, TransactionState};

/// An open transaction, as one of its partitions knows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OpenTransaction {
    pub partition: PartitionId,
    pub producer: ProducerIdAndEpoch,
}

/// How an [`OpenTransaction`] must end. Every transaction coordinator is asked, and the greatest of
/// their resolutions applies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Resolution {
    /// No marker will be written, and nothing proves that the transaction committed.
    Abort,
    /// No marker will be written, and the transaction committed.
    Commit,
    /// A transaction coordinator will still write a marker to the partition.
    Wait,
}

impl TransactionCoordinator {
    /// Returns one resolution for each transaction. It scans every transactional id, because a
    /// partition knows only the producer id.
    pub fn resolve_hanging(&self, open: &[OpenTransaction]) -> Vec<Resolution> {
        let mut by_producer = BTreeMap::<i64, Vec<usize>>::new();
        for (index, transaction) in open.iter().enumerate() {
            by_producer.entry(transaction.producer.id).or_default().push(index);
        }
        let mut resolutions = vec![Resolution::Abort; open.len()];
        for (_, transaction) in self.all() {
            for &index in
                by_producer.get(&transaction.last_transaction_producer_id()).into_iter().flatten()
            {
                resolutions[index] = resolutions[index].max(transaction.resolve(open[index]));
            }
        }
        resolutions
    }
}

impl TransactionMetadata {
    /// Returns the producer id that wrote the last transaction. It differs from the current
    /// producer id if that transaction exhausted the producer's epochs.
    fn last_transaction_producer_id(&self) -> i64 {
        match (self.state, self.previous_producer) {
            (TransactionState::Prepare { marker_producer, .. }, _) => marker_producer.id,
            (TransactionState::Complete { bumps_epoch: true, .. }, Some(previous_producer)) => {
                previous_producer.id
            }
            _ => self.producer.id,
        }
    }

    fn resolve(&self, open: OpenTransaction) -> Resolution {
        if self.partitions.contains(&open.partition) {
            return Resolution::Wait;
        }
        match self.state {
            // The commit proves something only if the transaction had an epoch of its own.
            // Otherwise it cannot be told apart from the producer's other transactions.
            TransactionState::Complete { is_commit: true, bumps_epoch: true }
                if self.previous_producer == Some(open.producer) =>
            {
                Resolution::Commit
            }
            _ => Resolution::Abort,
        }
    }
}
