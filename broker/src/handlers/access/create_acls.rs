//! CreateAcls.

use kafka_protocol::messages::create_acls_request::AclCreation;
use kafka_protocol::messages::create_acls_response::AclCreationResult;
use kafka_protocol::messages::{CreateAclsRequest, CreateAclsResponse};
use millrace_broker_runtime::ApiError;
use millrace_metadata::access::{Acl, AclRule, Operation};
use millrace_metadata::proto;
use millrace_rpc::proto::alter_access_request::edit::Kind;

use super::handlers::{AccessHandlers, authorize_acl_request, invalid_request};
use crate::handlers::call::Call;
use crate::handlers::codes::code_and_message;

impl AccessHandlers {
    pub(crate) async fn create_acls(
        &self,
        call: Call<'_>,
        request: CreateAclsRequest,
    ) -> CreateAclsResponse {
        let authorization =
            authorize_acl_request(&self.metadata.image(), call.caller, Operation::Alter);
        let acls: Vec<_> = request
            .creations
            .iter()
            .map(|creation| authorization.clone().and_then(|()| parse_acl(creation)))
            .collect();
        let edits = acls.iter().cloned().map(|acl| Ok(Kind::AddAcl(acl?.into()))).collect();
        let results = self.alter_access(edits, false).await;
        let results = acls.iter().zip(results).map(|(acl, result)| {
            if let Ok(acl) = acl {
                call.caller.audit_change(&result, format_args!("added the ACL: {acl}"));
            }
            let (error_code, error_message) = code_and_message(&result);
            AclCreationResult::default()
                .with_error_code(error_code)
                .with_error_message(error_message)
        });
        CreateAclsResponse::default().with_results(results.collect())
    }
}

fn parse_acl(creation: &AclCreation) -> Result<Acl, ApiError> {
    let rule = AclRule::try_from(proto::AclRule {
        kind: creation.resource_type.into(),
        name: creation.resource_name.to_string(),
        pattern: creation.resource_pattern_type.into(),
        operation: creation.operation.into(),
        effect: creation.permission_type.into(),
        host: creation.host.to_string(),
    });
    Ok(Acl { principal: creation.principal.to_string(), rule: rule.map_err(invalid_request)? })
}
