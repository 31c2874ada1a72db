//! DeleteAcls.

use kafka_protocol::messages::delete_acls_response::{
    DeleteAclsFilterResult, DeleteAclsMatchingAcl,
};
use kafka_protocol::messages::{DeleteAclsRequest, DeleteAclsResponse};
use millrace_broker_runtime::ApiError;
use millrace_metadata::access::{Acl, Operation};
use millrace_rpc::proto::AdminResult;
use millrace_rpc::proto::alter_access_request::edit::Kind;

use super::acl_filter::matching_acls;
use super::handlers::{AccessHandlers, authorize_acl_request, invalid_request};
use crate::auth::Caller;
use crate::handlers::call::Call;
use crate::handlers::codes::code_and_message;

/// The most ACLs that one request deletes, as in Kafka.
const MAX_DELETIONS: usize = 10_000;

impl AccessHandlers {
    pub(crate) async fn delete_acls(
        &self,
        call: Call<'_>,
        request: DeleteAclsRequest,
    ) -> DeleteAclsResponse {
        let matches = self.apply_filters(call.caller, &request).await;
        let edits = matches
            .iter()
            .flatten()
            .flatten()
            .map(|acl| Ok(Kind::RemoveAcl(acl.clone().into())))
            .collect();
        let mut results = self.alter_access(edits, false).await.into_iter();
        let filter_results = matches.into_iter().map(|acls| {
            let (error_code, error_message) = code_and_message(&acls);
            let deleted = acls.into_iter().flatten().zip(results.by_ref()).map(|(acl, result)| {
                call.caller.audit_change(&result, format_args!("removed the ACL: {acl}"));
                encode_deleted_acl(acl, &result)
            });
            DeleteAclsFilterResult::default()
                .with_error_code(error_code)
                .with_error_message(error_message)
                .with_matching_acls(deleted.collect())
        });
        DeleteAclsResponse::default().with_filter_results(filter_results.collect())
    }

    /// Returns each filter's ACLs in this broker's metadata image. The image has every change that was
    /// acknowledged while this broker was live.
    async fn apply_filters(
        &self,
        caller: &Caller,
        request: &DeleteAclsRequest,
    ) -> Vec<Result<Vec<Acl>, ApiError>> {
        let image = self.metadata.image();
        let authorization = authorize_acl_request(&image, caller, Operation::Alter);
        let mut matches = Vec::new();
        let mut remaining = MAX_DELETIONS;
        for filter in &request.filters {
            matches.push(authorization.clone().and_then(|()| {
                let acls = matching_acls(&image, filter)?;
                let too_many =
                    || invalid_request(format!("one request deletes at most {MAX_DELETIONS} ACLs"));
                remaining = remaining.checked_sub(acls.len()).ok_or_else(too_many)?;
                Ok(acls)
            }));
            // Each filter reads all ACLs, so other tasks get a turn in between.
            tokio::task::coop::consume_budget().await;
        }
        matches
    }
}

fn encode_deleted_acl(acl: Acl, result: &Result<AdminResult, ApiError>) -> DeleteAclsMatchingAcl {
    let (error_code, error_message) = code_and_message(result);
    let Acl { principal, rule } = acl;
    DeleteAclsMatchingAcl::default()
        .with_error_code(error_code)
        .with_error_message(error_message)
        .with_resource_type(rule.kind as i8)
        .with_resource_name(rule.name.into())
        .with_pattern_type(rule.pattern as i8)
        .with_principal(principal.into())
        .with_host(rule.host.into())
        .with_operation(rule.operation as i8)
        .with_permission_type(rule.effect as i8)
}
