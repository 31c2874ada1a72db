//! The transaction coordinator, as a state machine.
//!
//! A [`TransactionCoordinator`] holds the transactional ids of one partition of
//! `__transaction_state`. Requests and timers change its state at once, and
//! [`TransactionCoordinator::poll_effect`] returns the records to store. The caller appends those
//! records. It must not send a response or a marker for a transactional id until every record about
//! that id is committed.
//!
//! The crate has no socket, clock, task or source of randomness, and does not know Kafka's wire
//! format.

mod context;
mod coordinator;
mod hanging;
mod metadata;
mod record;

pub use context::TransactionContext;
pub use coordinator::{Effect, PendingMarkers, TransactionCoordinator};
pub use hanging::{OpenTransaction, Resolution};
pub use metadata::{ProducerIdAndEpoch, TransactionMetadata, TransactionState};
pub use record::RecordError;

/// The reason why the transaction coordinator rejects a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TransactionError {
    #[error("the producer id is not the one that is assigned to this transactional id")]
    InvalidProducerIdMapping,
    #[error(
        "a newer producer has taken over this transactional id, or the transaction has timed out"
    )]
    ProducerFenced,
    #[error("the previous transaction is still completing")]
    ConcurrentTransactions,
    #[error("the transaction is not ongoing, or has already ended with the opposite result")]
    InvalidState,
    #[error("the partition has not been added to an open transaction")]
    PartitionNotAdded,
    #[error("this broker has no producer id left to allocate")]
    OutOfProducerIds,
    #[error(
        "the broker's memory for transaction state is used up: lower transactional.id.expiration.ms, or raise the broker's memory limit"
    )]
    OverBudget,
}
