//! The coordination of transactions, as a state machine.
//!
//! A [`Shard`] holds the transactional ids of one partition of `__transaction_state`. Requests and
//! the time go in, and change it at once; what must be stored comes out of [`Shard::poll_effect`].
//! The caller appends that, and lets no answer about an id leave, and no marker, until all that was
//! written about the id is committed.
//!
//! The crate owns no socket, clock, task or random source, and knows nothing of Kafka's requests.

mod context;
mod hanging;
mod record;
mod shard;
mod transaction;

pub use context::Context;
pub use hanging::{OpenTransaction, Resolution};
pub use record::RecordError;
pub use shard::{Effect, Ending, Shard};
pub use transaction::{Phase, Producer, Transaction};

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TransactionError {
    #[error("the producer's id is not that of this transactional id")]
    UnknownProducer,
    #[error("a later producer has taken this transactional id, or the transaction has timed out")]
    Fenced,
    #[error("the last transaction is still being ended")]
    StillEnding,
    #[error("the transaction is not open, or has ended the other way")]
    WrongPhase,
    #[error("the partition has not been added to an open transaction")]
    NotAdded,
    #[error("this broker has no producer id to give out")]
    OutOfIds,
    #[error(
        "the broker's memory for transaction state is used up: lower transactional.id.expiration.ms, or raise the broker's memory limit"
    )]
    OverBudget,
}
