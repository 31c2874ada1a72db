use k8s_openapi::jiff::{SignedDuration, Timestamp};
use millrace_rpc::Role;
use serde_json::{Value, json, to_value};

use super::*;
use crate::certificates::{issue, new_authority};
use crate::fixtures::{cluster, plan};

/// The pod templates of the brokers and of the coordinators.
fn templates(spec: Value) -> [Value; 2] {
    let cluster = cluster(spec);
    let plan = plan(&cluster).unwrap();
    [to_value(stateful_set::build(&plan, 3, None)), to_value(deployment::build(&plan, None))]
        .map(|workload| workload.unwrap()["spec"]["template"].take())
}

#[test]
fn pods_dial_and_advertise_the_headless_services() {
    let command = |template: &Value| {
        let args = template["spec"]["containers"][0]["args"].as_array().unwrap();
        args.iter().map(|arg| arg.as_str().unwrap()).collect::<Vec<_>>().join(" ")
    };
    let [broker, coordinator] = templates(json!({}));
    assert_eq!(
        command(&broker),
        "broker --id=$(POD_NAME) --coordinator=events-coordinators.shop.svc:9094 \
         --listen=0.0.0.0:9092 --peer-listen=$(POD_IP):9093 \
         --advertise=$(POD_NAME).events-brokers.shop.svc:9092 --data-dir=/var/lib/millrace/data \
         --tls-dir=/etc/millrace/tls --metrics-listen=$(POD_IP):9095"
    );
    assert_eq!(
        command(&coordinator),
        "coordinator --listen=$(POD_IP):9094 --kubernetes-cluster=events --namespace=shop \
         --peer=events-coordinators.shop.svc:9094 --health-check-interval=500ms \
         --tls-dir=/etc/millrace/tls --metrics-listen=$(POD_IP):9095"
    );
    assert_eq!(broker["spec"]["automountServiceAccountToken"], false);
}

#[test]
fn the_pod_template_merges_by_name_and_cannot_change_the_selector() {
    let [broker, coordinator] = templates(json!({ "podTemplate": {
        "metadata": { "labels": { "team": "data", CLUSTER_LABEL: "other" } },
        "spec": {
            "imagePullSecrets": [{ "name": "registry" }],
            "containers": [
                { "name": "broker", "env": [{ "name": "TZ", "value": "UTC" }] },
                { "name": "sidecar", "image": "sidecar" },
            ],
        },
    }}));
    let (labels, containers) = (&broker["metadata"]["labels"], &broker["spec"]["containers"]);
    assert_eq!([&labels["team"], &labels[CLUSTER_LABEL]], ["data", "events"]);
    assert_eq!([&containers[0]["image"], &containers[1]["image"]], ["millrace:test", "sidecar"]);
    let env = &containers[0]["env"];
    assert_eq!([&env[0]["name"], &env[2]["name"]], ["POD_NAME", "TZ"]);
    assert_eq!(coordinator["spec"]["imagePullSecrets"][0]["name"], "registry");
    assert_eq!(coordinator["spec"]["containers"].as_array().unwrap().len(), 1);
}

#[test]
fn settings_and_size_restart_nothing() {
    let changed = json!({ "replicas": 5, "config": { "log.retention.ms": 1000 } });
    assert_eq!(templates(changed), templates(json!({})));
}

#[test]
fn children_inherit_no_label() {
    let metadata = service::bootstrap(&cluster(json!({}))).metadata;
    assert!(!metadata.labels.unwrap().contains_key("app.kubernetes.io/instance"));
    assert_eq!(metadata.owner_references.unwrap()[0].uid, "cluster-uid");
}

#[test]
fn the_claim_template_never_changes() {
    let first = cluster(json!({ "storage": { "size": "1Gi" } }));
    let running = stateful_set::build(&plan(&first).unwrap(), 3, None);
    let changed = cluster(json!({ "storage": { "size": "2Gi", "storageClassName": "fast" } }));
    assert_eq!(stateful_set::build(&plan(&changed).unwrap(), 3, Some(&running)), running);
}

#[test]
fn another_operator_changes_pinned_pods_only_along_with_their_spec() {
    let pinned = json!({ "image": "millrace:1" });
    let resized = json!({ "image": "millrace:1", "resources": { "limits": { "cpu": "1" } } });
    let scaled = json!({ "image": "millrace:1", "replicas": 5, "config": { "num.partitions": 2 } });
    for (before, after, kept) in [
        (json!({}), json!({}), [false, false]),
        (pinned.clone(), scaled, [true, true]),
        (pinned.clone(), resized, [false, true]),
        (pinned, json!({ "image": "millrace:2" }), [false, false]),
    ] {
        let (before, after) = (cluster(before), cluster(after));
        let (old, mut new) = (plan(&before).unwrap(), plan(&after).unwrap());
        new.image_pull_policy = Some("Always".into());
        let (brokers, coordinators) =
            (stateful_set::build(&old, 3, None), deployment::build(&old, None));
        let templates = [
            stateful_set::build(&new, 3, Some(&brokers)).spec.unwrap().template
                == brokers.spec.unwrap().template,
            deployment::build(&new, Some(&coordinators)).spec.unwrap().template
                == coordinators.spec.unwrap().template,
        ];
        assert_eq!(templates, kept, "{:?}", after.spec);

        let (mut reverted, first) = (plan(&before).unwrap(), stateful_set::build(&old, 3, None));
        reverted.image_pull_policy = new.image_pull_policy.clone();
        let edited = stateful_set::build(&new, 3, Some(&first));
        let is_back = stateful_set::build(&reverted, 3, Some(&edited)).spec == first.spec;
        assert_eq!(is_back, before.spec.image.is_some());
    }
}

#[test]
fn only_a_new_value_of_the_annotation_restarts() {
    let build = |value: Option<&str>, running: Option<&_>| {
        let mut cluster = cluster(json!({ "image": "millrace:1" }));
        cluster
            .annotations_mut()
            .extend(value.map(|it| ("millrace.dev/restart".into(), it.into())));
        stateful_set::build(&plan(&cluster).unwrap(), 3, running)
    };
    let first = build(Some("a"), Some(&build(None, None)));
    assert_ne!(first, build(None, None));
    assert_eq!(
        [None, Some("a"), Some("b")].map(|it| build(it, Some(&first)) == first),
        [true, true, false]
    );
}

#[test]
fn topics_are_not_created_automatically_unless_asked() {
    let key = "auto.create.topics.enable";
    assert_eq!(plan(&cluster(json!({}))).unwrap().config[key], "false");
    assert_eq!(plan(&cluster(json!({ "config": { key: true } }))).unwrap().config[key], "true");
}

#[test]
fn a_bad_spec_yields_no_plan() {
    for (spec, cause) in [
        (json!({ "config": { "num.partition": 3 } }), "\"num.partitions\""),
        (json!({ "storage": { "size": 0 } }), "spec.storage.size"),
        (json!({ "balancing": { "throttle": 0 } }), "spec.balancing.throttle"),
        (
            json!({ "affinity": { "nodeAfinity": {} } }),
            "spec.affinity: unknown field \"nodeAfinity\"",
        ),
        (
            json!({ "podTemplate": { "spec": { "containers": 1 } } }),
            "spec.podTemplate: invalid type",
        ),
    ] {
        let verdict = plan(&cluster(spec)).unwrap_err();
        assert!(verdict.message.contains(cause), "{verdict:?}");
    }
}

#[test]
fn a_stored_leaf_is_kept_until_it_is_old_damaged_or_of_another_authority() {
    let now = Timestamp::from_second(Timestamp::now().as_second()).unwrap();
    let authority = new_authority("events", now).unwrap();
    let leaf = (issue(&authority, Role::Broker, now).unwrap(), now);
    let mut stored = secret::leaf(&cluster(json!({})), Component::Broker, &authority, &leaf);
    let days_on = |days: i64| now + SignedDuration::from_hours(24 * days);

    assert!(secret::current_leaf(&stored, &authority, days_on(100)) == Some(leaf));
    assert!(secret::current_leaf(&stored, &authority, days_on(130)).is_none());
    assert!(secret::current_leaf(&stored, &new_authority("events", now).unwrap(), now).is_none());
    stored.data.as_mut().unwrap().remove("tls.key");
    assert!(secret::current_leaf(&stored, &authority, now).is_none());
}
