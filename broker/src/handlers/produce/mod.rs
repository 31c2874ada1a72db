//! Produce.

mod append;
mod handler;
mod pending;
mod rejected_batches;
mod response;
mod verification;

pub(crate) use handler::ProduceHandler;
pub(crate) use pending::PendingProduce;
pub(crate) use rejected_batches::RejectedBatches;
