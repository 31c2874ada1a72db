//! The handlers of the Kafka APIs. Each authorizes the caller before it looks at anything.
//!
//! A handler holds only the components of the runtime that it uses. The files directly in this directory
//! are either the handlers of single APIs, or helpers that several handlers share.

mod access;
mod call;
mod client_quotas;
mod cluster;
mod codes;
mod configs;
mod dispatch;
mod duplicates;
mod fetch;
mod groups;
mod isolation;
mod list_offsets;
mod lookup;
mod metadata;
mod offset_for_leader_epoch;
mod partition_metadata;
mod produce;
mod sasl;
mod timeouts;
mod topics;
mod transactions;

pub(crate) use call::{Call, client_id};
pub(crate) use client_quotas::{ConnectionQuotas, QuotaBuckets};
pub(crate) use dispatch::{ConnectionParts, Dispatcher};
pub(crate) use fetch::FetchState;
pub(crate) use produce::{PendingProduce, ProduceHandler, RejectedBatches};
pub(crate) use sasl::unexpected_sasl_handshake;
