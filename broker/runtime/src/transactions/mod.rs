//! The transaction coordinators, the markers that they write, and the partition leaders' checks with them.

mod coordinator;
mod hanging;
mod hold;
mod markers;
mod verification;

pub(crate) use coordinator::TransactionFinisher;
pub use coordinator::{TransactionCoordinators, TransactionRequests, transaction_context};
pub(crate) use hanging::HangingTransactions;
pub(crate) use hold::MarkerHold;
pub use markers::MarkerWriter;
pub use verification::TransactionVerifier;
