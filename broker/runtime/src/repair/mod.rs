//! Finds corrupt ranges in the logs, and repairs them from other replicas.

mod range_client;
mod range_server;
mod repairer;
mod salvage_reader;
mod scrubber;

pub(crate) use range_client::RangeClient;
pub(crate) use range_server::RangeServer;
pub(crate) use repairer::Repairer;
pub(crate) use salvage_reader::SalvageReader;
pub(crate) use scrubber::Scrubber;
