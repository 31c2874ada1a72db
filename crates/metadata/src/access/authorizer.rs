//! Evaluates the ACLs for one principal, as Kafka's `StandardAuthorizer` does.

use std::net::IpAddr;
use std::ops::Bound::{Included, Unbounded};
use std::sync::Arc;

use super::{
    AccessControl, AclRule, Effect, Operation, PatternKind, ResourceKind, RulesByName, WILDCARD,
};

const ANY_USER: &str = "User:*";

/// The ACL rules that apply to one client. An operation is allowed if some rule allows it and no
/// rule denies it.
#[derive(Clone, Debug)]
pub struct PrincipalAcls {
    /// The rules of the principal itself, and the rules of `User:*`.
    rules: [Option<Arc<RulesByName>>; 2],
    /// The client's address, in canonical form.
    host: IpAddr,
}

impl AccessControl {
    pub fn acls_for(&self, principal: &str, host: IpAddr) -> PrincipalAcls {
        let rules = [principal, ANY_USER].map(|principal| self.rules.get(principal).cloned());
        PrincipalAcls { rules, host: host.to_canonical() }
    }
}

impl PrincipalAcls {
    pub fn allows(&self, operation: Operation, kind: ResourceKind, name: &str) -> bool {
        let mut matching = self.matching_rules(operation, kind, name).peekable();
        matching.peek().is_some() && matching.all(|rule| rule.effect == Effect::Allow)
    }

    /// Whether the operation is allowed on at least one resource of this type. The resource need
    /// not exist.
    pub fn allows_any(&self, operation: Operation, kind: ResourceKind) -> bool {
        let rules = self.rules.iter().flatten().flat_map(|rules| rules.values().flatten());
        let mut allowing = rules.filter(|rule| {
            rule.effect == Effect::Allow && rule.applies_to(kind, operation, self.host)
        });
        allowing.any(|allow| {
            // A rule that denies one literal name leaves the other names under an allowed prefix.
            let cancels_allow = |deny: &AclRule| {
                allow.pattern == PatternKind::Literal
                    || deny.pattern == PatternKind::Prefixed
                    || deny.name == WILDCARD
            };
            let mut matching = self.matching_rules(operation, kind, &allow.name);
            !matching.any(|rule| rule.effect == Effect::Deny && cancels_allow(rule))
        })
    }

    fn matching_rules(
        &self,
        operation: Operation,
        kind: ResourceKind,
        name: &str,
    ) -> impl Iterator<Item = &AclRule> {
        let candidates = self.rules.iter().flatten().flat_map(move |rules| {
            rules_with_prefix_of(rules, name).chain(rules.get(WILDCARD).into_iter().flatten())
        });
        candidates.filter(move |rule| {
            rule.matches_resource(name) && rule.applies_to(kind, operation, self.host)
        })
    }
}

/// Returns the rules whose name is a prefix of `name`. Each lookup skips all the rules whose names
/// share too short a prefix with `name`.
fn rules_with_prefix_of<'left>(
    rules: &'left RulesByName,
    name: &str,
) -> impl Iterator<Item = &'left AclRule> {
    let mut longest_prefix = Some(name);
    let next = move || loop {
        let bound = longest_prefix?;
        let (key, found) = rules.range::<str, _>((Unbounded, Included(bound))).next_back()?;
        let shared_bytes =
            key.bytes().zip(bound.bytes()).take_while(|(left, right)| left == right).count();
        let is_prefix = shared_bytes == key.len();
        let end = shared_bytes.checked_sub(usize::from(is_prefix));
        longest_prefix = end.map(|end| &bound[..bound.floor_char_boundary(end)]);
        if is_prefix {
            return Some(found);
        }
    };
    std::iter::from_fn(next).flatten()
}
