//! Finds the ACLs that match a filter of DescribeAcls or DeleteAcls.

use kafka_protocol::messages::delete_acls_request::DeleteAclsFilter;
use millrace_broker_runtime::ApiError;
use millrace_metadata::ClusterState;
use millrace_metadata::access::{Acl, AclRule, Effect, Operation, PatternKind, ResourceKind};

use super::handlers::invalid_request;

/// In each of a filter's enumerations, this code matches every value.
const ANY: i8 = 1;
/// As a filter's pattern type, this code matches every ACL that applies to the resource name.
const MATCH: i8 = 2;

pub(super) fn matching_acls(
    image: &ClusterState,
    filter: &DeleteAclsFilter,
) -> Result<Vec<Acl>, ApiError> {
    let kind = parse_code(filter.resource_type_filter, ResourceKind::from_code)?;
    let pattern = match filter.pattern_type_filter {
        MATCH => None,
        code => parse_code(code, PatternKind::from_code)?,
    };
    let operation = parse_code(filter.operation, Operation::from_code)?;
    let effect = parse_code(filter.permission_type, Effect::from_code)?;
    let matches_name = |rule: &AclRule| match filter.resource_name_filter.as_deref() {
        None => true,
        Some(name) if filter.pattern_type_filter == MATCH => rule.matches_resource(name),
        Some(name) => name == rule.name,
    };
    let matching = image.access().acls().filter(|(principal, rule)| {
        kind.is_none_or(|kind| kind == rule.kind)
            && pattern.is_none_or(|pattern| pattern == rule.pattern)
            && operation.is_none_or(|operation| operation == rule.operation)
            && effect.is_none_or(|effect| effect == rule.effect)
            && matches_name(rule)
            && filter.principal_filter.as_deref().is_none_or(|wanted| wanted == *principal)
            && filter.host_filter.as_deref().is_none_or(|host| host == rule.host)
    });
    Ok(matching
        .map(|(principal, rule)| Acl { principal: principal.into(), rule: rule.clone() })
        .collect())
}

/// Returns `None` for the code that matches every value.
fn parse_code<T>(code: i8, parse: impl Fn(i8) -> Option<T>) -> Result<Option<T>, ApiError> {
    if code == ANY {
        return Ok(None);
    }
    match parse(code) {
        Some(value) => Ok(Some(value)),
        None => Err(invalid_request(format!("the filter has the unknown value {code}"))),
    }
}
