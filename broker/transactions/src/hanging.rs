//! Transactions that a partition has open, and that no transaction coordinator will end.
//!
//! That takes a loss: of the partition's marker, or of the transaction coordinator's records.

use std::collections::BTreeMap;

use millrace_ids::PartitionId;

use crate::{ProducerIdAndEpoch, TransactionCoordinator, TransactionMetadata, TransactionState};

/// A transaction as one of its partitions sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OpenTransaction {
    pub partition: PartitionId,
    pub producer: ProducerIdAndEpoch,
}

/// What is to become of an [`OpenTransaction`]. Of all shards' resolutions, the greatest holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Resolution {
    /// No marker will come, and nothing proves that the transaction committed.
    Abort,
    /// No marker will come, and the transaction committed.
    Commit,
    /// A transaction coordinator will still write a marker to the partition.
    Wait,
}

impl TransactionCoordinator {
    /// Returns one resolution for each transaction. It reads every id, since a partition knows only
    /// the producer.
    pub fn resolve_hanging(&self, open: &[OpenTransaction]) -> Vec<Resolution> {
        let mut by_producer = BTreeMap::<i64, Vec<usize>>::new();
        for (index, asked) in open.iter().enumerate() {
            by_producer.entry(asked.producer.id).or_default().push(index);
        }
        let mut resolutions = vec![Resolution::Abort; open.len()];
        for (_, transaction) in self.all() {
            for &index in by_producer.get(&transaction.writer_id()).into_iter().flatten() {
                resolutions[index] = resolutions[index].max(transaction.resolve(open[index]));
            }
        }
        resolutions
    }
}

impl TransactionMetadata {
    /// The producer id of the last transaction. It is not the present one once epochs have run out.
    fn writer_id(&self) -> i64 {
        match (self.state, self.former) {
            (TransactionState::Prepare { marker_producer: marked, .. }, _) => marked.id,
            (TransactionState::Complete { bumps_epoch: true, .. }, Some(former)) => former.id,
            _ => self.producer.id,
        }
    }

    fn resolve(&self, open: OpenTransaction) -> Resolution {
        match self.state {
            _ if self.partitions.contains(&open.partition) => Resolution::Wait,
            // Only a transaction with an epoch of its own can be told from the producer's others.
            TransactionState::Complete { is_commit: true, bumps_epoch: true }
                if self.former == Some(open.producer) =>
            {
                Resolution::Commit
            }
            _ => Resolution::Abort,
        }
    }
}
