//! DescribeAcls.

use std::collections::BTreeMap;

use kafka_protocol::messages::delete_acls_request::DeleteAclsFilter;
use kafka_protocol::messages::describe_acls_response::{AclDescription, DescribeAclsResource};
use kafka_protocol::messages::{DescribeAclsRequest, DescribeAclsResponse};
use millrace_metadata::access::{Acl, Operation};

use super::acl_filter::matching_acls;
use super::handlers::{AccessHandlers, authorize_acl_request};
use crate::handlers::call::Call;
use crate::handlers::codes::code_and_message;

impl AccessHandlers {
    pub(crate) fn describe_acls(
        &self,
        call: Call<'_>,
        request: DescribeAclsRequest,
    ) -> DescribeAclsResponse {
        let image = self.metadata.image();
        let authorization = authorize_acl_request(&image, call.caller, Operation::Describe);
        let (error_code, error_message) = code_and_message(&authorization);
        let response = DescribeAclsResponse::default()
            .with_error_code(error_code)
            .with_error_message(error_message);
        if authorization.is_err() {
            return response;
        }
        let filter = DeleteAclsFilter::default()
            .with_resource_type_filter(request.resource_type_filter)
            .with_resource_name_filter(request.resource_name_filter)
            .with_pattern_type_filter(request.pattern_type_filter)
            .with_principal_filter(request.principal_filter)
            .with_host_filter(request.host_filter)
            .with_operation(request.operation)
            .with_permission_type(request.permission_type);
        // No ACL has a value that only a newer client knows, so such a filter matches nothing.
        let acls = matching_acls(&image, &filter).unwrap_or_default();
        response.with_resources(group_by_resource(acls))
    }
}

fn group_by_resource(acls: Vec<Acl>) -> Vec<DescribeAclsResource> {
    let mut resources = BTreeMap::<_, Vec<_>>::new();
    for Acl { principal, rule } in acls {
        let description = AclDescription::default()
            .with_principal(principal.into())
            .with_host(rule.host.into())
            .with_operation(rule.operation as i8)
            .with_permission_type(rule.effect as i8);
        resources.entry((rule.kind, rule.name, rule.pattern)).or_default().push(description);
    }
    let resources = resources.into_iter().map(|((kind, name, pattern), acls)| {
        DescribeAclsResource::default()
            .with_resource_type(kind as i8)
            .with_resource_name(name.into())
            .with_pattern_type(pattern as i8)
            .with_acls(acls)
    });
    resources.collect()
}
