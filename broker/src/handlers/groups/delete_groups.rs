//! DeleteGroups.

use kafka_protocol::messages::delete_groups_response::DeletableGroupResult;
use kafka_protocol::messages::{DeleteGroupsRequest, DeleteGroupsResponse};
use millrace_broker_runtime::ApiError;
use millrace_broker_runtime::coordinator_runtime::Access;
use millrace_metadata::access::Operation;

use super::handlers::GroupHandlers;
use crate::auth::Caller;
use crate::handlers::call::Call;
use crate::handlers::codes::code_and_message;
use crate::handlers::duplicates::deduplicate;

impl GroupHandlers {
    pub(crate) async fn delete_groups(
        &self,
        call: Call<'_>,
        request: DeleteGroupsRequest,
    ) -> DeleteGroupsResponse {
        let mut results = Vec::new();
        for (group_id, _) in deduplicate(request.groups_names, Clone::clone) {
            let result = self.delete_group(call.caller, &group_id).await;
            call.caller
                .audit_change(&result, format_args!("deleted the group {:?}", group_id.as_str()));
            let (error_code, _) = code_and_message(&result);
            results.push(
                DeletableGroupResult::default().with_group_id(group_id).with_error_code(error_code),
            );
        }
        DeleteGroupsResponse::default().with_results(results)
    }

    async fn delete_group(&self, caller: &Caller, group_id: &str) -> Result<(), ApiError> {
        caller.authorize_group(Operation::Delete, group_id)?;
        let deletion = self.groups.request(group_id, Access::Write, |coordinator, context| {
            coordinator.handle_delete_group(group_id, context)
        });
        deletion.await
    }
}
