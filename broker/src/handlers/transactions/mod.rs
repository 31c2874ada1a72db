//! The APIs with which producers run their transactions, and administrators inspect or abort them.

mod add_offsets_to_txn;
mod add_partitions_to_txn;
mod describe_producers;
mod describe_transactions;
mod end_txn;
mod fencing;
mod handlers;
mod init_producer_id;
mod list_transactions;
mod write_txn_markers;

pub(crate) use handlers::TransactionHandlers;
