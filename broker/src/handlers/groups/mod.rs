//! The APIs of the group coordinator: membership, committed offsets and administration.

mod checks;
mod consumer_group_describe;
mod consumer_group_heartbeat;
mod delete_groups;
mod describe_groups;
mod handlers;
mod heartbeat;
mod join_group;
mod leave_group;
mod list_groups;
mod offset_commit;
mod offset_delete;
mod offset_fetch;
mod offset_filter;
mod responses;
mod sync_group;
mod txn_offset_commit;

pub(crate) use handlers::GroupHandlers;
