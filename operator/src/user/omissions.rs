//! Keeps the denials and hosts that an edit of a user's ACLs merely omits, until the annotation
//! confirms it.

use kube::ResourceExt;
use millrace_crds::{StreamUser, StreamUserStatus, UserAcl};

use crate::condition::Condition;
use crate::confirmation::{self, NOT_CONFIRMED};

/// Returns the user with the restrictions that it keeps, and why it stalls if it keeps any.
pub(super) fn review(
    declared: &StreamUser,
    status: &StreamUserStatus,
) -> (StreamUser, Option<Condition>) {
    let (mut user, mut omitted) = (declared.clone(), Vec::new());
    for before in &status.restrictions {
        let is_related = |acl: &UserAcl| {
            acl.resource == before.resource
                && acl.operations.iter().any(|operation| before.operations.contains(operation))
        };
        let subject = before.resource.name.as_deref().unwrap_or("the cluster");
        if before.is_denial() {
            // An entry with an explicit effect decides, whether it allows or denies.
            let stated =
                declared.spec.acls.iter().filter(|acl| is_related(acl) && acl.effect.is_some());
            let stated = Vec::from_iter(stated.flat_map(|acl| &acl.operations));
            let mut kept = before.clone();
            kept.operations.retain(|operation| !stated.contains(&operation));
            if !kept.operations.is_empty() {
                user.spec.acls.push(kept);
                omitted.push(format!("the denial on {subject:?}"));
            }
            continue;
        }
        let is_widened = |acl: &UserAcl| is_related(acl) && !acl.is_denial() && acl.host.is_none();
        for (index, acl) in declared.spec.acls.iter().enumerate().filter(|(_, acl)| is_widened(acl))
        {
            let kept = UserAcl { host: before.host.clone(), ..acl.clone() };
            // One entry may have replaced several, each with a host of its own.
            match user.spec.acls[index].host {
                None => user.spec.acls[index] = kept,
                Some(_) => user.spec.acls.push(kept),
            }
            omitted.push(format!("the host of the ACL on {subject:?}"));
        }
    }
    omitted.sort();
    omitted.dedup();
    let change = (declared.uid(), status.restrictions_generation, &omitted);
    let value = format!("open-{}", confirmation::digest(&format!("{change:?}")));
    if omitted.is_empty() || confirmation::is_given(declared, &value) {
        return (declared.clone(), None);
    }
    let message = format!(
        "spec.acls omits what limits this user, so the earlier limits stay in effect. Declare them \
         again, state effect: Allow or host: \"*\", or {}. Omitted: {}.",
        confirmation::instruction(&value),
        omitted.join(", ")
    );
    (user, Some(Condition::stalled(NOT_CONFIRMED, message)))
}

/// Records the restrictions of a user that the cluster has accepted.
pub(super) fn record(applied: &StreamUser, status: &mut StreamUserStatus) {
    let restricts =
        |acl: &&UserAcl| acl.is_denial() || acl.host.as_ref().is_some_and(|host| host != "*");
    let restrictions = Vec::from_iter(applied.spec.acls.iter().filter(restricts).cloned());
    let is_same = restrictions.len() == status.restrictions.len()
        && restrictions.iter().all(|acl| status.restrictions.contains(acl));
    if !is_same {
        status.restrictions = restrictions;
        status.restrictions_generation = applied.metadata.generation;
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::fixtures::user;

    fn with_acls(entries: &[Value]) -> StreamUser {
        let acls = entries.iter().cloned().map(|mut acl| {
            acl["resource"] = json!({ "type": "Topic", "name": "payroll" });
            acl["operations"] = json!(["Read"]);
            acl
        });
        user(json!({ "acls": Value::from_iter(acls) }))
    }

    #[test]
    fn a_denial_or_a_host_goes_only_with_an_explicit_value() {
        let (deny, host) = (json!({ "effect": "Deny" }), json!({ "host": "10.0.0.1" }));
        for (before, after, is_kept) in [
            (&deny, vec![json!({})], true),
            (&deny, vec![], true),
            (&deny, vec![json!({ "effect": "Allow" })], false),
            (&deny, vec![deny.clone()], false),
            (&host, vec![json!({})], true),
            (&host, vec![], false),
            (&host, vec![json!({ "host": "*" })], false),
        ] {
            let (first, mut status) = (with_acls(std::slice::from_ref(before)), Default::default());
            record(&first, &mut status);
            // The second pass starts from what the first one recorded.
            for _ in 0..2 {
                let (applied, stall) = review(&with_acls(&after), &status);
                assert_eq!(stall.is_some(), is_kept, "{before} to {after:?}");
                assert!(!is_kept || applied.spec.acls.contains(&first.spec.acls[0]));
                record(&applied, &mut status);
            }
        }
    }
}
