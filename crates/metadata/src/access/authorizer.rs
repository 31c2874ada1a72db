//! What the ACLs mean for one caller, as Kafka's standard authorizer reads them.

use std::net::IpAddr;
use std::ops::Bound::{Included, Unbounded};
use std::sync::Arc;

use super::{
    AccessControl, AclRule, Effect, Operation, PatternKind, ResourceKind, Rules, WILDCARD,
};

const ANY_USER: &str = "User:*";

/// The rules that name a caller. What none allows is denied, and so is what any denies.
#[derive(Clone, Debug)]
pub struct PrincipalAcls {
    rules: [Option<Arc<Rules>>; 2],
    host: IpAddr,
}

impl AccessControl {
    pub fn acls_for(&self, principal: &str, host: IpAddr) -> PrincipalAcls {
        let rules = [principal, ANY_USER].map(|it| self.rules.get(it).cloned());
        PrincipalAcls { rules, host: host.to_canonical() }
    }
}

impl PrincipalAcls {
    pub fn allows(&self, operation: Operation, kind: ResourceKind, name: &str) -> bool {
        let mut deciding = self.covering(operation, kind, name).peekable();
        deciding.peek().is_some() && deciding.all(|rule| rule.effect == Effect::Allow)
    }

    /// Whether some resource of the kind, which need not exist, would be allowed.
    pub fn allows_any(&self, operation: Operation, kind: ResourceKind) -> bool {
        let all = self.rules.iter().flatten().flat_map(|rules| rules.values().flatten());
        all.filter(|it| it.effect == Effect::Allow && it.decides(kind, operation, self.host)).any(
            |allowing| {
                // Denying one name leaves the others that start with it.
                let is_voiding = |it: &AclRule| {
                    allowing.pattern == PatternKind::Literal
                        || it.pattern == PatternKind::Prefixed
                        || it.name == WILDCARD
                };
                !self
                    .covering(operation, kind, &allowing.name)
                    .any(|it| it.effect == Effect::Deny && is_voiding(it))
            },
        )
    }

    fn covering(
        &self,
        operation: Operation,
        kind: ResourceKind,
        name: &str,
    ) -> impl Iterator<Item = &AclRule> {
        let near = self.rules.iter().flatten().flat_map(move |rules| {
            under_prefixes(rules, name).chain(rules.get(WILDCARD).into_iter().flatten())
        });
        near.filter(move |rule| {
            rule.matches_resource(name) && rule.decides(kind, operation, self.host)
        })
    }
}

/// The rules whose name starts `name`. Each step skips all that shares too little with it.
fn under_prefixes<'a>(rules: &'a Rules, name: &str) -> impl Iterator<Item = &'a AclRule> {
    let mut longest = Some(name);
    let next = move || loop {
        let bound = longest?;
        let (key, found) = rules.range::<str, _>((Unbounded, Included(bound))).next_back()?;
        let shared = key.bytes().zip(bound.bytes()).take_while(|(a, b)| a == b).count();
        let is_prefix = shared == key.len();
        let end = shared.checked_sub(usize::from(is_prefix));
        longest = end.map(|end| &bound[..bound.floor_char_boundary(end)]);
        if is_prefix {
            return Some(found);
        }
    };
    std::iter::from_fn(next).flatten()
}
