//! What a namespace may have in a cluster of another namespace. The coordinator knows nothing of
//! namespaces, so these are the only checks.

use std::collections::BTreeSet;

use millrace_crds::{DeclaredUser, StreamCluster, StreamClusterSpec};
use millrace_metadata::access::ResourceKind;
use millrace_metadata::proto::OwningResource;

use crate::condition::Condition;

/// What a resource asks for.
#[derive(Clone, Copy)]
pub(crate) enum Usage<'a> {
    Topic(&'a str),
    User(&'a DeclaredUser),
    Mirror,
}

/// The condition is the same whether or not the cluster exists, which another namespace must not
/// learn.
pub(crate) fn not_allowed(namespace: &str) -> Condition {
    let message = format!(
        "clusterRef names no StreamCluster that lists the namespace {namespace:?} in \
         spec.allowedNamespaces. Ask the cluster's owner."
    );
    Condition::stalled("NamespaceNotAllowed", message)
}

/// Checks a resource in `namespace`, which is not the cluster's own namespace.
pub(crate) fn admit(
    spec: &StreamClusterSpec,
    namespace: &str,
    usage: Usage,
) -> Result<(), Condition> {
    let prefixes = prefixes(spec, namespace).ok_or_else(|| not_allowed(namespace))?;
    let reject = |cause: String| Err(Condition::stalled("NameNotAllowed", cause));
    let check = |what: &str, name: &str| match covers(prefixes, name) {
        true => Ok(()),
        false => reject(format!(
            "{what} {name:?} starts with none of this namespace's prefixes: {prefixes:?}."
        )),
    };
    let user = match usage {
        Usage::Topic(name) => return check("The topic's name", name),
        Usage::User(user) => user,
        Usage::Mirror => {
            return reject("Only the cluster's own namespace may have a mirror.".into());
        }
    };
    check("The user's name", &user.name)?;
    if spec.super_users.contains(&user.name) {
        return reject(format!("The name {:?} is reserved for the cluster's owner.", user.name));
    }
    user.rules.iter().try_for_each(|rule| match rule.kind {
        // A pattern matches only names that start with it, and no allowed prefix matches the
        // wildcard.
        ResourceKind::Topic | ResourceKind::Group | ResourceKind::TransactionalId => {
            check(&format!("The ACL on the {:?}", rule.kind), &rule.name)
        }
        kind => {
            reject(format!("Only the cluster's own namespace may have an ACL on the {kind:?}."))
        }
    })
}

/// The names in a user's ACLs, except those that start with another of them. They are stored with
/// the user, so that [`may_keep_user`] can check the ACLs that were applied.
pub(crate) fn acl_prefixes(user: &DeclaredUser) -> Vec<String> {
    let mut names =
        Vec::from_iter(BTreeSet::from_iter(user.rules.iter().map(|rule| rule.name.clone())));
    names.dedup_by(|later, kept| later.starts_with(kept.as_str()));
    names
}

pub(crate) fn may_keep_topic(cluster: &StreamCluster, namespace: &str, name: &str) -> bool {
    is_own_namespace(cluster, namespace)
        || admit(&cluster.spec, namespace, Usage::Topic(name)).is_ok()
}

pub(crate) fn may_keep_user(cluster: &StreamCluster, owner: &OwningResource, name: &str) -> bool {
    let is_within = |prefixes: &[String]| {
        covers(prefixes, name)
            && owner.config_keys.iter().all(|reached| covers(prefixes, reached))
            && !cluster.spec.super_users.iter().any(|super_user| super_user == name)
    };
    is_own_namespace(cluster, &owner.namespace)
        || prefixes(&cluster.spec, &owner.namespace).is_some_and(is_within)
}

pub(crate) fn is_own_namespace(cluster: &StreamCluster, namespace: &str) -> bool {
    cluster.metadata.namespace.as_deref() == Some(namespace)
}

fn prefixes<'a>(spec: &'a StreamClusterSpec, namespace: &str) -> Option<&'a [String]> {
    let entry = spec.allowed_namespaces.iter().find(|entry| entry.name == namespace)?;
    spec.authenticates_all().then_some(&entry.prefixes)
}

/// The schema already rejects prefixes of the wildcard and of the internal topics.
fn covers(prefixes: &[String], name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && prefixes.iter().any(|prefix| !prefix.is_empty() && name.starts_with(prefix))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::fixtures::{cluster, user};

    fn shared(prefixes: &[&str]) -> StreamCluster {
        cluster(json!({
            "listeners": [{ "name": "a", "port": 9092, "authentication": { "type": "Scram" } }],
            "superUsers": ["pay-root"],
            "allowedNamespaces": [{ "name": "pay", "prefixes": prefixes }],
        }))
    }

    fn declared(name: &str, resources: &[Value]) -> DeclaredUser {
        let acl = |resource| json!({ "resource": resource, "operations": ["Read"] });
        let acls: Vec<_> = resources.iter().map(acl).collect();
        user(json!({ "userName": name, "acls": acls })).declared().unwrap()
    }

    fn on(kind: &str, name: &str, pattern: &str) -> Value {
        json!({ "type": kind, "name": name, "patternType": pattern })
    }

    #[test]
    fn every_name_must_start_with_a_prefix() {
        let spec = shared(&["pay-", "kafka", "", "_", "*"]).spec;
        let is_admitted = |usage| admit(&spec, "pay", usage).is_ok();
        for (name, is_within) in [
            ("pay-", true),
            ("pay-in", true),
            ("pay", false),
            ("p", false),
            ("Pay-in", false),
            ("x-pay-in", false),
            ("__consumer_offsets", false),
        ] {
            assert_eq!(is_admitted(Usage::Topic(name)), is_within, "{name}");
            assert_eq!(admit(&spec, "pay", Usage::User(&declared(name, &[]))).is_ok(), is_within);
            for kind in ["Topic", "Group", "TransactionalId"] {
                for pattern in ["Literal", "Prefixed"] {
                    let user = declared("pay-a", &[on(kind, name, pattern)]);
                    let outcome = admit(&spec, "pay", Usage::User(&user));
                    assert_eq!(outcome.is_ok(), is_within, "{kind} {name} {pattern}");
                }
            }
        }
        for user in [
            declared("pay-a", &[on("Topic", "pay-in", "Literal"), on("Topic", "*", "Literal")]),
            declared("pay-a", &[json!({ "type": "Cluster" })]),
            declared("pay-root", &[]),
        ] {
            assert_eq!(
                admit(&spec, "pay", Usage::User(&user)).unwrap_err().reason,
                "NameNotAllowed"
            );
        }
    }

    #[test]
    fn a_namespace_must_be_listed_and_every_listener_authenticate() {
        let mut spec = shared(&["pay-"]).spec;
        assert_eq!(admit(&spec, "bank", Usage::Topic("pay-in")), Err(not_allowed("bank")));
        spec.listeners.push(millrace_crds::Listener::plain());
        assert_eq!(admit(&spec, "pay", Usage::Topic("pay-in")), Err(not_allowed("pay")));
    }

    #[test]
    fn no_prefix_admits_a_mirror() {
        assert!(admit(&shared(&["pay-"]).spec, "pay", Usage::Mirror).is_err());
    }

    #[test]
    fn a_user_goes_with_any_prefix_that_it_was_applied_under() {
        let names = ["pay-a", "pay-a1", "tax-b"].map(|name| on("Topic", name, "Prefixed"));
        let keys = acl_prefixes(&declared("pay-a", &names));
        assert_eq!(keys, ["pay-a", "tax-b"]);
        let owner =
            OwningResource { namespace: "pay".into(), config_keys: keys, ..Default::default() };
        for (prefixes, is_kept) in [
            (&["pay-", "tax-"][..], true),
            (&["p", "tax-b"], true),
            (&["pay-"], false),
            (&["pay-a1", "tax-"], false),
        ] {
            assert_eq!(may_keep_user(&shared(prefixes), &owner, "pay-a"), is_kept, "{prefixes:?}");
        }
        assert!(!may_keep_user(&shared(&["pay-", "tax-"]), &owner, "pay-root"));
        assert!(!may_keep_user(&cluster(json!({})), &owner, "pay-a"));
        let at_home = OwningResource { namespace: "shop".into(), ..owner };
        assert!(may_keep_user(&shared(&["pay-"]), &at_home, "pay-root"));
    }
}
