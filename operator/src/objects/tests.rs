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
    [to_value(stateful_set::build(&plan, 3, None)), to_value(deployment::build(&plan))]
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
fn changed_storage_is_reported_and_not_attempted() {
    let first = cluster(json!({ "storage": { "size": "1Gi" } }));
    let running = stateful_set::build(&plan(&first).unwrap(), 3, None);
    for (storage, difference) in [
        (json!({ "size": "1024Mi" }), None),
        (json!({ "size": "2Gi" }), Some("set spec.storage.size back to 1Gi")),
        (
            json!({ "size": "1Gi", "storageClassName": "fast" }),
            Some("remove spec.storage.storageClassName"),
        ),
    ] {
        let changed = cluster(json!({ "storage": storage }));
        assert_eq!(stateful_set::build(&plan(&changed).unwrap(), 3, Some(&running)), running);
        let found = stateful_set::storage_difference(&changed.spec.storage, &running);
        assert_eq!(found.as_deref(), difference);
    }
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
