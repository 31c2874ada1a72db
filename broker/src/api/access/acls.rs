//! DescribeAcls, CreateAcls and DeleteAcls.

use std::collections::BTreeMap;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::create_acls_request::AclCreation;
use kafka_protocol::messages::create_acls_response::AclCreationResult;
use kafka_protocol::messages::delete_acls_request::DeleteAclsFilter;
use kafka_protocol::messages::delete_acls_response::{
    DeleteAclsFilterResult, DeleteAclsMatchingAcl,
};
use kafka_protocol::messages::describe_acls_response::{AclDescription, DescribeAclsResource};
use kafka_protocol::messages::{
    CreateAclsRequest, CreateAclsResponse, DeleteAclsRequest, DeleteAclsResponse,
    DescribeAclsRequest, DescribeAclsResponse,
};
use kafka_protocol::protocol::StrBytes;
use millrace_metadata::access::{Acl, AclRule, Effect, Operation, PatternKind, ResourceKind};
use millrace_metadata::{ClusterState, proto};
use millrace_rpc::proto::alter_access_request::edit::Kind;

use super::alter;
use crate::api::caller::Caller;
use crate::api::codes::{Failure, error_of};
use crate::node::Node;

/// In a filter, for each of its enumerations.
const ANY: i8 = 1;
/// As a filter's pattern: every ACL that bears on the name.
const MATCH: i8 = 2;
/// As in Kafka, for one request.
const MAX_DELETED: usize = 10_000;

pub(in crate::api) fn describe(
    node: &Node,
    caller: &Caller,
    request: DescribeAclsRequest,
) -> DescribeAclsResponse {
    let filter = DeleteAclsFilter::default()
        .with_resource_type_filter(request.resource_type_filter)
        .with_resource_name_filter(request.resource_name_filter)
        .with_pattern_type_filter(request.pattern_type_filter)
        .with_principal_filter(request.principal_filter)
        .with_host_filter(request.host_filter)
        .with_operation(request.operation)
        .with_permission_type(request.permission_type);
    let state = node.state();
    // No ACL has a value that only a newer client knows.
    let found = admit(&state, caller, Operation::Describe)
        .map(|()| matching(&state, &filter).unwrap_or_default());
    let (code, message) = error_of(&found);
    let mut by_resource = BTreeMap::<_, Vec<_>>::new();
    for Acl { principal, rule } in found.into_iter().flatten() {
        let described = AclDescription::default()
            .with_principal(principal.into())
            .with_host(rule.host.into())
            .with_operation(rule.operation as i8)
            .with_permission_type(rule.effect as i8);
        by_resource.entry((rule.kind, rule.name, rule.pattern)).or_default().push(described);
    }
    let resources = by_resource.into_iter().map(|((kind, name, pattern), acls)| {
        DescribeAclsResource::default()
            .with_resource_type(kind as i8)
            .with_resource_name(name.into())
            .with_pattern_type(pattern as i8)
            .with_acls(acls)
    });
    DescribeAclsResponse::default()
        .with_error_code(code)
        .with_error_message(message)
        .with_resources(resources.collect())
}

pub(in crate::api) async fn create(
    node: &Node,
    caller: &Caller,
    request: CreateAclsRequest,
) -> CreateAclsResponse {
    let admitted = admit(&node.state(), caller, Operation::Alter);
    let acls: Vec<_> =
        request.creations.iter().map(|it| admitted.clone().and(stated(it))).collect();
    let asked = acls.iter().cloned().map(|acl| Ok(Kind::AddAcl(acl?.into())));
    let results = acls.iter().zip(alter(node, asked, false).await).map(|(acl, outcome)| {
        if let Ok(acl) = acl {
            caller.note_change(&outcome, format_args!("added the ACL: {acl}"));
        }
        let (code, message) = error_of(&outcome);
        AclCreationResult::default().with_error_code(code).with_error_message(message)
    });
    CreateAclsResponse::default().with_results(results.collect())
}

/// The filters are applied to this broker's copy, which has every change that was acknowledged
/// while it was live.
pub(in crate::api) async fn delete(
    node: &Node,
    caller: &Caller,
    request: DeleteAclsRequest,
) -> DeleteAclsResponse {
    let (state, mut room, mut matched) = (node.state(), MAX_DELETED, Vec::new());
    let admitted = admit(&state, caller, Operation::Alter);
    for filter in &request.filters {
        matched.push(admitted.clone().and_then(|()| {
            let acls = matching(&state, filter)?;
            let too_many = format!("one request deletes at most {MAX_DELETED} ACLs");
            room =
                room.checked_sub(acls.len()).ok_or(Failure::new(Code::InvalidRequest, too_many))?;
            Ok(acls)
        }));
        // Each filter reads all ACLs.
        tokio::task::coop::consume_budget().await;
    }
    let asked: Vec<_> = matched.iter().flatten().flatten().cloned().collect();
    let asked = asked.into_iter().map(|acl| Ok(Kind::RemoveAcl(acl.into())));
    let mut outcomes = alter(node, asked, false).await.into_iter();
    let results = matched.into_iter().map(|acls| {
        let (code, message) = error_of(&acls);
        let acls = acls.into_iter().flatten().zip(outcomes.by_ref()).map(|(acl, outcome)| {
            caller.note_change(&outcome, format_args!("removed the ACL: {acl}"));
            let ((code, message), Acl { principal, rule }) = (error_of(&outcome), acl);
            DeleteAclsMatchingAcl::default()
                .with_error_code(code)
                .with_error_message(message)
                .with_resource_type(rule.kind as i8)
                .with_resource_name(rule.name.into())
                .with_pattern_type(rule.pattern as i8)
                .with_principal(principal.into())
                .with_host(rule.host.into())
                .with_operation(rule.operation as i8)
                .with_permission_type(rule.effect as i8)
        });
        DeleteAclsFilterResult::default()
            .with_error_code(code)
            .with_error_message(message)
            .with_matching_acls(acls.collect())
    });
    DeleteAclsResponse::default().with_filter_results(results.collect())
}

fn admit(state: &ClusterState, caller: &Caller, operation: Operation) -> Result<(), Failure> {
    caller.on_cluster(operation)?;
    let unsecured =
        || Failure::new(Code::SecurityDisabled, "no listener authenticates its clients");
    state.is_secured().then_some(()).ok_or_else(unsecured)
}

fn stated(creation: &AclCreation) -> Result<Acl, Failure> {
    let rule = AclRule::try_from(proto::AclRule {
        kind: creation.resource_type.into(),
        name: creation.resource_name.to_string(),
        pattern: creation.resource_pattern_type.into(),
        operation: creation.operation.into(),
        effect: creation.permission_type.into(),
        host: creation.host.to_string(),
    });
    let rule = rule.map_err(|error| Failure::new(Code::InvalidRequest, error))?;
    Ok(Acl { principal: creation.principal.to_string(), rule })
}

fn matching(state: &ClusterState, filter: &DeleteAclsFilter) -> Result<Vec<Acl>, Failure> {
    let is_match = filter.pattern_type_filter == MATCH;
    let kind = choice(filter.resource_type_filter, ResourceKind::from_code)?;
    let pattern =
        if is_match { None } else { choice(filter.pattern_type_filter, PatternKind::from_code)? };
    let operation = choice(filter.operation, Operation::from_code)?;
    let effect = choice(filter.permission_type, Effect::from_code)?;
    let fits =
        |wanted: &Option<StrBytes>, text: &str| wanted.as_deref().is_none_or(|it| it == text);
    let found = state.access().acls().filter(|(principal, rule)| {
        let name = filter.resource_name_filter.as_deref();
        kind.is_none_or(|it| it == rule.kind)
            && pattern.is_none_or(|it| it == rule.pattern)
            && operation.is_none_or(|it| it == rule.operation)
            && effect.is_none_or(|it| it == rule.effect)
            && name.is_none_or(|name| {
                if is_match { rule.matches_resource(name) } else { name == rule.name }
            })
            && fits(&filter.principal_filter, principal)
            && fits(&filter.host_filter, &rule.host)
    });
    Ok(found
        .map(|(principal, rule)| Acl { principal: principal.into(), rule: rule.clone() })
        .collect())
}

/// `None` is any.
fn choice<T>(code: i8, parse: impl Fn(i8) -> Option<T>) -> Result<Option<T>, Failure> {
    let unknown =
        || Failure::new(Code::InvalidRequest, format!("the filter has the unknown value {code}"));
    (code != ANY).then(|| parse(code).ok_or_else(unknown)).transpose()
}
