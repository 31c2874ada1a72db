//! Mirrors, which copy topics and group offsets from a source cluster.
//!
//! Each partition's leader fetches that partition from the source (`fetcher_manager`, `fetcher`, `gaps`).
//! One broker, the mirror supervisor, also polls the source's topics and groups, and tells the coordinator
//! what to create and when a promotion may take effect (`supervisor`). `manager` starts both for each
//! mirror in the metadata image.

mod credentials;
mod fetcher;
mod fetcher_manager;
mod gaps;
mod group_offsets;
mod manager;
mod open_transactions;
mod positions;
mod promotion;
mod revision;
mod source;
mod source_states;
mod supervisor;
mod throttle;
mod topic_diff;

pub use credentials::MirrorCredentials;
pub(crate) use fetcher::Destination;
pub(crate) use manager::MirrorManager;
pub(crate) use open_transactions::abort_transactions_after_promotion;
pub(crate) use positions::{PositionClient, PositionServer};
pub(crate) use source::SourceAccess;
pub(crate) use supervisor::MirrorSupervisor;
