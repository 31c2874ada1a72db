//! The checks that precede most requests to a group coordinator.

use millrace_broker_runtime::ApiError;
use millrace_groups::GroupError;
use millrace_metadata::access::Operation;

use crate::auth::Caller;

/// Authorizes `operation` on the group, and then rejects an empty group id.
pub(super) fn check_group(
    caller: &Caller,
    operation: Operation,
    group_id: &str,
) -> Result<(), ApiError> {
    caller.authorize_group(operation, group_id)?;
    check_group_id(group_id)
}

/// The group with the empty id can only store offsets.
pub(super) fn check_group_id(group_id: &str) -> Result<(), ApiError> {
    if group_id.is_empty() {
        return Err(GroupError::InvalidGroupId.into());
    }
    Ok(())
}
