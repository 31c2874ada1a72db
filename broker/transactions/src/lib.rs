//! The coordination of transactions, as a state machine.
//!
//! A [`TransactionCoordinator`] holds the transactional ids of one partition of `__transaction_state`. Requests and
//! the time go in, and change it at once; what must be stored comes out of [`TransactionCoordinator::poll_effect`].
//! The caller appends that, and lets no answer about an id leave, and no marker, until all that was
//! written about the id is committed.
//!
//! The crate owns no socket, clock, task or random source, and knows nothing of Kafka's requests.

mod context;
mod hanging;
mod record;
mod shard;
mod transaction;

pub use context::TransactionContext;
pub use hanging::{OpenTransaction, Resolution};
pub use record::RecordError;
pub use shard::{Effect, PendingMarkers, TransactionCoordinator};
pub use transaction::{ProducerIdAndEpoch, TransactionMetadata, TransactionState};

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TransactionError {
    #[error("the producer's id is not that of this transactional id")]
    InvalidProducerIdMapping,
    #[error("a later producer has taken this transactional id, or the transaction has timed out")]
    ProducerFenced,
    #[error("the last transaction is still being ended")]
    ConcurrentTransactions,
    #[error("the transaction is not open, or has ended the other way")]
    InvalidState,
    #[error("the partition has not been added to an open transaction")]
    PartitionNotAdded,
    #[error("this broker has no producer id to give out")]
    OutOfProducerIds,
    #[error(
        "the broker's memory for transaction state is used up: lower transactional.id.expiration.ms, or raise the broker's memory limit"
    )]
    OverBudget,
}
