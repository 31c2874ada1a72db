//! Keeps the access controls that an edit merely omits, until the annotation confirms their
//! removal.
//!
//! The coordinator does the same for settings. The rest of such an edit is applied.

use millrace_crds::{
    Listener, NetworkPolicyMode, NetworkPolicySpec, StreamCluster, StreamClusterSpec, TrafficPolicy,
};
use serde::{Deserialize, Serialize};

use super::peers;
use crate::condition::Condition;
use crate::confirmation::{self, NOT_CONFIRMED};

/// The parts of a spec that decide who can reach a cluster.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Exposure {
    pub listeners: Vec<Listener>,
    pub network_policy: NetworkPolicySpec,
    /// How many changes the annotation has confirmed. The count makes each confirmation value
    /// unique.
    pub confirmations: u32,
}

impl Exposure {
    pub(super) fn of(spec: &StreamClusterSpec) -> Exposure {
        let network_policy = spec.network_policy.clone();
        Exposure { listeners: spec.listeners(), network_policy, confirmations: 0 }
    }

    pub(super) fn is_secured(&self) -> bool {
        !self.listeners.iter().all(Listener::is_anonymous)
    }

    pub(super) fn encode(&self) -> String {
        serde_json::to_string(self).expect("a spec is JSON")
    }
}

pub(super) struct Review {
    /// The resource, with the access controls that it keeps.
    pub cluster: StreamCluster,
    pub exposure: Exposure,
    pub stall: Option<Condition>,
}

struct Omission {
    field: String,
    /// The explicit value that makes the change, if there is one.
    explicit: Option<String>,
}

/// `applied` is the exposure that was last in effect, if it is known.
pub(super) fn review(declared: &StreamCluster, applied: Option<&Exposure>) -> Review {
    let (mut cluster, mut stall) = (declared.clone(), None);
    let mut confirmations = applied.map_or(0, |applied| applied.confirmations);
    if let Some(applied) = applied {
        let mut omissions = keep_listeners(&mut cluster.spec, applied);
        omissions.extend(keep_policy(&mut cluster.spec.network_policy, &applied.network_policy));
        let fields = Vec::from_iter(omissions.iter().map(|omission| omission.field.as_str()));
        let value = format!("open-{}", confirmation::digest(&format!("{confirmations}{fields:?}")));
        if !omissions.is_empty() && confirmation::is_given(declared, &value) {
            (cluster, confirmations) = (declared.clone(), confirmations + 1);
        } else if !omissions.is_empty() {
            stall = Some(explain(&omissions, &value));
        }
    }
    let exposure = Exposure { confirmations, ..Exposure::of(&cluster.spec) };
    Review { cluster, exposure, stall }
}

fn keep_listeners(spec: &mut StreamClusterSpec, applied: &Exposure) -> Vec<Omission> {
    let is_plain = |listener: &Listener| listener.is_anonymous() && listener.tls.is_none();
    if spec.listeners.is_empty() && !applied.listeners.iter().all(is_plain) {
        spec.listeners.clone_from(&applied.listeners);
        // Declaring a listener that was anonymous already would confirm nothing.
        let explicit = (!applied.listeners.iter().any(Listener::is_anonymous))
            .then(|| "declare a listener whose authentication.type is None".to_owned());
        return vec![Omission { field: "spec.listeners".to_owned(), explicit }];
    }

    let declared = spec.listeners.clone();
    let is_gone = |old: &&Listener| declared.iter().all(|new| new.name != old.name);
    let (mut omissions, mut is_opened_explicitly) = (Vec::new(), false);
    for listener in &mut spec.listeners {
        // A listener that is renamed keeps its port.
        let namesake = applied.listeners.iter().find(|old| old.name == listener.name);
        let renamed =
            || applied.listeners.iter().filter(is_gone).find(|old| old.port == listener.port);
        let before = namesake.or_else(renamed);
        is_opened_explicitly |= listener.is_anonymous()
            && listener.authentication.is_some()
            && before.is_none_or(|before| !before.is_anonymous());
        if let Some(before) = before {
            omissions.extend(keep_fields(listener, before));
        }
    }
    // Without any listener that authenticates, no ACL would apply to the others.
    if applied.is_secured() && !Exposure::of(spec).is_secured() && !is_opened_explicitly {
        spec.listeners.clone_from(&applied.listeners);
        let field = "the last listener that authenticates".to_owned();
        omissions.push(Omission { field, explicit: None });
    }
    omissions
}

fn keep_fields(listener: &mut Listener, before: &Listener) -> Vec<Omission> {
    let (mut omissions, path) = (Vec::new(), format!("spec.listeners[{:?}]", listener.name));
    let mut note = |field: &str, explicit: Option<&str>| {
        let explicit = explicit.map(|explicit| format!("set {path}.{explicit}"));
        omissions.push(Omission { field: format!("{path}.{field}"), explicit });
    };
    if listener.authentication.is_none() && !before.is_anonymous() {
        listener.authentication = before.authentication;
        note("authentication", Some("authentication.type to None"));
    }
    if listener.tls.is_none() && before.tls.is_some() {
        listener.tls.clone_from(&before.tls);
        note("tls", None);
    }
    if !listener.is_external() {
        return omissions;
    }
    for (key, value) in &before.service_annotations {
        if !listener.service_annotations.contains_key(key) {
            listener.service_annotations.insert(key.clone(), value.clone());
            note(&format!("serviceAnnotations[{key:?}]"), None);
        }
    }
    let local = Some(TrafficPolicy::Local);
    if listener.external_traffic_policy.is_none() && before.external_traffic_policy == local {
        listener.external_traffic_policy = local;
        note("externalTrafficPolicy", Some("externalTrafficPolicy to Cluster"));
    }
    omissions
}

fn keep_policy(policy: &mut NetworkPolicySpec, before: &NetworkPolicySpec) -> Vec<Omission> {
    let mut omissions = Vec::new();
    // In these modes the user's own policies decide, and the policies of `Auto` would override
    // them.
    let is_user_managed =
        matches!(before.mode(), NetworkPolicyMode::ClosedToClients | NetworkPolicyMode::None);
    if policy.mode.is_none() && is_user_managed {
        policy.mode = before.mode;
        let explicit = Some("set spec.networkPolicy.mode to Auto".to_owned());
        omissions.push(Omission { field: "spec.networkPolicy.mode".to_owned(), explicit });
    }
    if policy.mode() == before.mode() && policy.are_metrics_open() && !before.are_metrics_open() {
        policy.metrics.clone_from(&before.metrics);
        omissions.push(Omission { field: "spec.networkPolicy.metrics".to_owned(), explicit: None });
    }
    for (field, peers, before) in [
        ("clients", &mut policy.clients, &before.clients),
        ("metrics", &mut policy.metrics, &before.metrics),
    ] {
        if peers::is_any_widened(before, peers) {
            peers.clone_from(before);
            let field = format!("a part of a peer in spec.networkPolicy.{field}");
            omissions.push(Omission { field, explicit: None });
        }
    }
    omissions
}

fn explain(omissions: &[Omission], value: &str) -> Condition {
    let explicit: Option<Vec<_>> =
        omissions.iter().map(|omission| omission.explicit.clone()).collect();
    let how = explicit.map_or_else(|| confirmation::instruction(value), |all| all.join(", and "));
    let fields = Vec::from_iter(omissions.iter().map(|omission| omission.field.as_str()));
    // The list comes last, since a long message is truncated.
    let message = format!(
        "The spec omits what limits access to the cluster, so the earlier values stay in effect. \
         Declare them again, or to confirm the change, {how}. Omitted: {}.",
        fields.join(", ")
    );
    Condition::stalled(NOT_CONFIRMED, message)
}

#[cfg(test)]
mod tests {
    use kube::ResourceExt;
    use millrace_crds::CONFIRM_ANNOTATION;
    use serde_json::{Value, json};

    use super::*;
    use crate::fixtures::cluster;

    fn secured() -> Value {
        json!({
            "listeners": [
                { "name": "plain", "port": 9092 },
                { "name": "inside", "port": 9096, "tls": {}, "authentication": { "type": "Scram" } },
                {
                    "name": "outside", "port": 443, "type": "LoadBalancer", "tls": {},
                    "authentication": { "type": "Scram" }, "externalTrafficPolicy": "Local",
                    "serviceAnnotations": { "internal": "true" },
                },
            ],
            "networkPolicy": { "mode": "ClosedToClients" },
        })
    }

    fn without(pointers: &[&str]) -> Value {
        let mut spec = secured();
        for pointer in pointers {
            let (parent, last) = pointer.rsplit_once('/').unwrap();
            match spec.pointer_mut(parent).unwrap() {
                Value::Array(items) => drop(items.remove(last.parse().unwrap())),
                fields => drop(fields.as_object_mut().unwrap().remove(last).unwrap()),
            }
        }
        spec
    }

    fn applied(spec: Value) -> Exposure {
        Exposure::of(&cluster(spec).spec)
    }

    #[test]
    fn each_omission_keeps_the_old_value_and_says_how_to_confirm() {
        for (pointers, how) in [
            (&["/listeners"][..], "annotation"),
            (&["/listeners/1/authentication"], "authentication.type to None"),
            (&["/listeners/1/tls"], "annotation"),
            (&["/listeners/1/tls", "/listeners/1/authentication"], "annotation"),
            (&["/listeners/2/serviceAnnotations"], "annotation"),
            (&["/listeners/2/externalTrafficPolicy"], "externalTrafficPolicy to Cluster"),
            (&["/listeners/2", "/listeners/1"], "annotation"),
            (&["/networkPolicy"], "mode to Auto"),
            (&["/networkPolicy/mode"], "mode to Auto"),
        ] {
            let found = review(&cluster(without(pointers)), Some(&applied(secured())));
            assert_eq!(found.exposure, applied(secured()), "{pointers:?}");
            let message = found.stall.unwrap().message;
            assert!(message.contains(how), "{pointers:?}: {message}");
        }
    }

    #[test]
    fn the_last_peer_of_the_metrics_is_kept_where_they_would_open() {
        let open = json!({ "networkPolicy": { "mode": "OpenToClients" } });
        let mut narrowed = open.clone();
        narrowed["networkPolicy"]["metrics"] = json!([{ "podSelector": {} }]);
        let found = review(&cluster(open), Some(&applied(narrowed.clone())));
        assert_eq!((found.stall.is_some(), found.exposure), (true, applied(narrowed)));
    }

    #[test]
    fn a_peer_that_drops_a_condition_is_kept_as_it_was() {
        let labels = |labels| json!({ "namespaceSelector": { "matchLabels": labels } });
        let (shop, all) = (labels(json!({ "a": "shop" })), json!({ "namespaceSelector": {} }));
        let mut narrow = shop.clone();
        narrow["podSelector"] =
            json!({ "matchExpressions": [{ "key": "a", "operator": "Exists" }] });
        let block = |except| json!({ "ipBlock": { "cidr": "10.0.0.0/8", "except": except } });
        for (before, after, is_kept) in [
            (json!([shop]), json!([all]), true),
            (json!([shop]), json!([labels(Value::Null)]), true),
            (json!([narrow]), json!([shop]), true),
            (json!([block(json!(["10.1.0.0/16"]))]), json!([block(json!([]))]), true),
            (json!([shop]), json!([narrow]), false),
            (json!([shop]), json!([labels(json!({ "a": "bank" }))]), false),
            (json!([shop]), json!([shop, all]), false),
            (json!([narrow, shop]), json!([shop]), false),
            (json!([shop]), json!([{ "podSelector": {} }]), false),
        ] {
            for field in ["clients", "metrics"] {
                let spec = |peers: &Value| json!({ "networkPolicy": { field: peers } });
                let found = review(&cluster(spec(&after)), Some(&applied(spec(&before))));
                let expected = applied(spec(if is_kept { &before } else { &after }));
                assert_eq!((found.stall.is_some(), found.exposure), (is_kept, expected), "{after}");
            }
        }
    }

    #[test]
    fn a_renamed_listener_keeps_what_it_omits() {
        let mut spec = without(&["/listeners/1/tls"]);
        spec["listeners"][1]["name"] = json!("renamed");
        let found = review(&cluster(spec), Some(&applied(secured())));
        assert!(found.stall.is_some() && found.cluster.spec.listeners[1].tls.is_some());
    }

    #[test]
    fn explicit_values_and_omissions_that_open_nothing_go_through() {
        let open = json!([{ "name": "new", "port": 1, "authentication": { "type": "None" } }]);
        let mode = |mode| json!({ "networkPolicy": { "mode": mode } });
        for (before, after) in [
            (secured(), without(&["/listeners/2"])),
            (secured(), without(&["/listeners/0"])),
            (secured(), json!({ "listeners": open, "networkPolicy": { "mode": "Auto" } })),
            (mode("OpenToClients"), json!({})),
            (json!({}), mode("OpenToClients")),
            (json!({ "listeners": open }), json!({})),
        ] {
            let found = review(&cluster(after.clone()), Some(&applied(before)));
            assert_eq!((found.stall, found.exposure), (None, applied(after)));
        }
    }

    #[test]
    fn a_confirmation_serves_for_one_change_only() {
        let mut edited = cluster(without(&["/listeners/1/tls"]));
        let message = review(&edited, Some(&applied(secured()))).stall.unwrap().message;
        let value = message.split('"').nth(1).unwrap().to_owned();
        edited.annotations_mut().insert(CONFIRM_ANNOTATION.into(), value);
        let confirmed = review(&edited, Some(&applied(secured())));
        assert_eq!((&confirmed.stall, &confirmed.cluster.spec), (&None, &edited.spec));

        let restored = review(&cluster(secured()), Some(&confirmed.exposure));
        assert!(review(&edited, Some(&restored.exposure)).stall.is_some());
        edited.spec = cluster(without(&["/listeners/2/tls"])).spec;
        assert!(review(&edited, Some(&applied(secured()))).stall.is_some());
    }
}
