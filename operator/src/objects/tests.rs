use k8s_openapi::api::apps::v1::StatefulSet;
use serde_json::{Value, json, to_value};

use super::*;
use crate::fixtures::{authority, cluster, day, validate};
use crate::pki::{CaPurpose, CertificateAuthority, Stage};

/// The pod templates of the brokers and of the coordinators.
fn templates(spec: Value) -> [Value; 2] {
    let cluster = cluster(spec);
    let validated = validate(&cluster).unwrap();
    [
        to_value(stateful_set::build(&validated, 3, None)),
        to_value(deployment::build(&validated, None)),
    ]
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
fn pods_log_in_json_only_if_the_operator_does() {
    let cluster = cluster(json!({}));
    let mut validated = validate(&cluster).unwrap();
    let variable = json!({ "name": "MILLRACE_LOG_FORMAT", "value": "json" });
    for json_logs in [false, true] {
        validated.json_logs = json_logs;
        for workload in [
            to_value(stateful_set::build(&validated, 3, None)),
            to_value(deployment::build(&validated, None)),
        ] {
            let env = &workload.unwrap()["spec"]["template"]["spec"]["containers"][0]["env"];
            assert_eq!(env.as_array().unwrap().contains(&variable), json_logs);
        }
    }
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
    let metadata = service::coordinators(&cluster(json!({}))).metadata;
    assert!(!metadata.labels.unwrap().contains_key("app.kubernetes.io/instance"));
    assert_eq!(metadata.owner_references.unwrap()[0].uid, "cluster-uid");
}

#[test]
fn the_claim_template_never_changes() {
    let first = cluster(json!({ "storage": { "size": "1Gi" } }));
    let running = stateful_set::build(&validate(&first).unwrap(), 3, None);
    let changed = cluster(json!({ "storage": { "size": "2Gi", "storageClassName": "fast" } }));
    assert_eq!(stateful_set::build(&validate(&changed).unwrap(), 3, Some(&running)), running);
}

#[test]
fn another_operator_changes_pinned_pods_only_along_with_their_spec() {
    let pinned = json!({ "image": "millrace:1" });
    let resized = json!({ "image": "millrace:1", "resources": { "limits": { "cpu": "1" } } });
    let scaled = json!({ "image": "millrace:1", "replicas": 5, "config": { "num.partitions": 2 } });
    let listening = |listeners: Value| json!({ "image": "millrace:1", "listeners": [listeners] });
    let plain = json!({ "name": "plain", "port": 9092, "advertisedHost": "b{id}" });
    for (before, after, kept) in [
        (pinned.clone(), listening(plain), [true, true]),
        (pinned.clone(), listening(json!({ "name": "a", "port": 9092 })), [false, true]),
        (json!({}), json!({}), [false, false]),
        (pinned.clone(), scaled, [true, true]),
        (pinned.clone(), resized, [false, true]),
        (pinned, json!({ "image": "millrace:2" }), [false, false]),
    ] {
        let (before, after) = (cluster(before), cluster(after));
        let (old, mut new) = (validate(&before).unwrap(), validate(&after).unwrap());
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

        let (mut reverted, first) =
            (validate(&before).unwrap(), stateful_set::build(&old, 3, None));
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
            .extend(value.map(|request| ("millrace.dev/restart".into(), request.into())));
        stateful_set::build(&validate(&cluster).unwrap(), 3, running)
    };
    let first = build(Some("a"), Some(&build(None, None)));
    assert_ne!(first, build(None, None));
    assert_eq!(
        [None, Some("a"), Some("b")].map(|request| build(request, Some(&first)) == first),
        [true, true, false]
    );
}

#[test]
fn topics_are_not_created_automatically_unless_asked() {
    let key = "auto.create.topics.enable";
    assert_eq!(validate(&cluster(json!({}))).unwrap().config[key], "false");
    assert_eq!(validate(&cluster(json!({ "config": { key: true } }))).unwrap().config[key], "true");
}

#[test]
fn a_bad_spec_yields_no_plan() {
    for (spec, cause) in [
        (json!({ "config": { "num.partition": 3 } }), "\"num.partitions\""),
        (
            json!({ "listeners": [{ "name": "a", "port": 1, "advertisedHost": "a" }] }),
            "spec.listeners[\"a\"]",
        ),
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
        let condition = validate(&cluster(spec)).unwrap_err();
        assert!(condition.message.contains(cause), "{condition:?}");
    }
}

fn exposed() -> Value {
    let scram = json!({ "type": "Scram" });
    json!({ "listeners": [
        { "name": "a", "port": 9093, "tls": {}, "authentication": { "type": "MutualTls" } },
        {
            "name": "b", "port": 443, "type": "LoadBalancer", "authentication": scram,
            "tls": { "certificateSecretRef": { "name": "public" } },
            "serviceAnnotations": { "dns": "{id}.example.com" },
        },
    ]})
}

#[test]
fn listeners_become_flags_and_mounts() {
    let [broker, _] = templates(exposed());
    let container = &broker["spec"]["containers"][0];
    assert_eq!(
        container["args"].as_array().unwrap()[3..6],
        [
            "--listener=name=a,listen=0.0.0.0:19093,\
             advertise=$(POD_NAME).events-brokers.shop.svc:19093,tls=/etc/millrace/tls/listener,\
             auth=mutual-tls,certificates=declared,client-ca=/etc/millrace/tls/clients-ca.crt",
            "--listener=name=b,listen=0.0.0.0:10443,advertise=declared,\
             tls=/etc/millrace/listeners/b,auth=scram",
            "--peer-listen=$(POD_IP):9093",
        ]
    );
    assert_eq!(broker["spec"]["volumes"][1]["secret"]["secretName"], "public");
    assert_eq!(container["volumeMounts"][2]["mountPath"], "/etc/millrace/listeners/b");

    let cluster = cluster(exposed());
    let one = to_value(service::external(&cluster, &cluster.spec.listeners[1], Some(2))).unwrap();
    assert_eq!(one["metadata"]["name"], "events-b-2");
    assert_eq!(one["metadata"]["annotations"]["dns"], "2.example.com");
    assert_eq!(one["spec"]["selector"]["statefulset.kubernetes.io/pod-name"], "events-broker-2");
    assert_eq!(
        [&one["spec"]["ports"][0]["port"], &one["spec"]["ports"][0]["targetPort"]],
        [443, 10443]
    );
}

#[test]
fn the_default_listener_adds_nothing_to_the_pods() {
    let [broker, _] = templates(json!({}));
    let secret = json!({ "secretName": "events-broker-tls", "defaultMode": 0o440 });
    assert_eq!(broker["spec"]["volumes"], json!([{ "name": "internal-tls", "secret": secret }]));
    let ports = broker["spec"]["containers"][0]["ports"].as_array().unwrap();
    assert_eq!(
        Vec::from_iter(ports.iter().map(|port| &port["name"])),
        ["kafka", "peer", "metrics"]
    );
}

#[test]
fn only_the_cluster_and_the_operator_reach_the_internal_ports() {
    let ports = json!([{ "containerPort": 8080 }, { "containerPort": 9093 }]);
    for (mode, component, expected) in [
        ("OpenToClients", Component::Broker, json!([[9093], [8080, 9095, 10443, 19093]])),
        ("OpenToClients", Component::Coordinator, json!([[9094], [9095]])),
        ("ClosedToClients", Component::Broker, json!([[9093], [9095]])),
        ("None", Component::Broker, Value::Null),
        ("Auto", Component::Broker, json!([[9093], [10443, 19093], [8080], [8080, 9095]])),
        ("Auto", Component::Coordinator, json!([[9094], [9095]])),
    ] {
        let mut spec = exposed();
        spec["networkPolicy"]["mode"] = json!(mode);
        spec["podTemplate"]["spec"]["containers"] = json!([{ "name": "sidecar", "ports": ports }]);
        let policy = network_policy::build(
            &validate(&cluster(spec)).unwrap(),
            component,
            "system",
            &[].into(),
        );
        let numbers = policy.map(|policy| {
            let rules = policy.spec.unwrap().ingress.unwrap();
            let peers = to_value(&rules[0].from).unwrap();
            assert_eq!(peers[1]["podSelector"]["matchLabels"][CLUSTER_LABEL], "events");
            let operator_namespace =
                &peers[2]["namespaceSelector"]["matchLabels"]["kubernetes.io/metadata.name"];
            assert_eq!(operator_namespace, "system");
            let ports =
                rules.into_iter().map(|rule| rule.ports.unwrap().into_iter().map(|port| port.port));
            Vec::from_iter(ports.map(Vec::from_iter))
        });
        assert_eq!(json!(numbers), expected, "{mode}");
    }
}

#[test]
fn anonymous_listeners_and_metrics_admit_only_the_namespace_and_named_peers() {
    let peer = |name: &str| json!({ "namespaceSelector": { "matchLabels": { "kubernetes.io/metadata.name": name } } });
    let own = json!({ "podSelector": {} });
    let scram = json!({ "name": "a", "port": 9096, "authentication": { "type": "Scram" } });
    let admitted = |policy: Value, anonymous_ports: &[i32], port: i32| {
        let listeners = json!([{ "name": "plain", "port": 9092, "tls": {} }, scram]);
        let cluster = cluster(json!({ "listeners": listeners, "networkPolicy": policy }));
        let (validated, anonymous) =
            (validate(&cluster).unwrap(), anonymous_ports.iter().copied().collect());
        let policy = network_policy::build(&validated, Component::Broker, "system", &anonymous);
        let rules = to_value(policy.unwrap().spec.unwrap().ingress).unwrap();
        let has_port = |rule: &&Value| {
            rule["ports"].as_array().unwrap().iter().any(|entry| entry["port"] == port)
        };
        let rule = rules.as_array().unwrap().iter().find(has_port);
        rule.map_or(json!("nobody"), |rule| rule.get("from").cloned().unwrap_or(json!("all")))
    };
    let named = json!({ "clients": [peer("apps")], "metrics": [peer("agents")] });
    let closed = json!({ "mode": "ClosedToClients", "clients": [peer("apps")] });
    assert_eq!(admitted(json!({}), &[], 9092), json!([own]));
    assert_eq!(admitted(json!({}), &[], 9096), "all");
    assert_eq!(
        admitted(json!({}), &[9096], 9096),
        json!([own]),
        "until every broker has restarted"
    );
    assert_eq!(admitted(json!({}), &[], 9095), json!([own, peer("monitoring")]));
    assert_eq!(admitted(named.clone(), &[], 9092), json!([own, peer("apps")]));
    assert_eq!(admitted(named, &[], 9095), json!([own, peer("monitoring"), peer("agents")]));
    assert_eq!(admitted(closed, &[], 9096), json!([peer("apps")]));
    assert_eq!(admitted(json!({ "mode": "ClosedToClients" }), &[], 9096), "nobody");
}

#[test]
fn a_pod_tells_which_of_its_internal_ports_are_anonymous() {
    let (none, scram) = (json!({ "type": "None" }), json!({ "type": "Scram" }));
    let cluster = cluster(json!({ "listeners": [
        { "name": "plain", "port": 9092 },
        { "name": "a", "port": 443, "tls": {} },
        { "name": "b", "port": 9096, "authentication": scram },
        { "name": "c", "port": 9097, "type": "NodePort", "authentication": none },
    ]}));
    let pod = stateful_set::pod_for(&stateful_set::build(&validate(&cluster).unwrap(), 1, None), 0);
    assert_eq!(Vec::from_iter(listener::anonymous_ports(&pod)), [9092, 10443]);
}

#[test]
fn what_is_open_to_anonymous_clients_is_warned_of() {
    let warnings = |spec| validate(&cluster(spec)).unwrap().warnings.join("\n");
    assert_eq!(warnings(json!({})), "");
    let open = json!({ "networkPolicy": { "mode": "OpenToClients" } });
    assert!(warnings(open).contains(r#"anonymous listener "plain""#));
    assert!(warnings(json!({ "superUsers": ["ANONYMOUS"] })).contains("has ANONYMOUS"));
}

#[test]
fn a_cluster_that_waits_for_its_turn_keeps_its_image_even_through_an_edit() {
    let (before, edited) = (cluster(json!({})), cluster(json!({ "nodeSelector": { "a": "b" } })));
    let old = validate(&before).unwrap();
    let (brokers, coordinators) =
        (stateful_set::build(&old, 3, None), deployment::build(&old, None));
    for (cluster, is_same) in [(&before, true), (&edited, false)] {
        let mut new = validate(cluster).unwrap();
        (new.image, new.json_logs) = ("millrace:next".into(), true);
        new.hold_back(&coordinators);
        let held = stateful_set::build(&new, 3, Some(&brokers));
        assert_eq!(held.spec == brokers.spec, is_same);
        let containers = |set: &StatefulSet| {
            to_value(set).unwrap()["spec"]["template"]["spec"]["containers"].clone()
        };
        assert_eq!(containers(&held), containers(&brokers));
    }
}

#[test]
fn an_authority_is_stored_whole_at_each_stage() {
    let other = authority().signer;
    for stage in [Stage::Steady, Stage::Retiring(other.certificate.clone()), Stage::Trusting(other)]
    {
        let rotating = CertificateAuthority {
            stage,
            delivered: Some(day(1)),
            request: Some("x".into()),
            ..authority()
        };
        let stored = secret::authority(&cluster(json!({})), CaPurpose::Clients, &rotating);
        assert!(secret::stored_authority(&stored) == rotating);

        // Applying the next stage must overwrite every trace of this one, whoever owns the fields.
        let steady = CertificateAuthority { request: rotating.request, ..authority() };
        let (mut merged, next) =
            (stored, secret::authority(&cluster(json!({})), CaPurpose::Clients, &steady));
        k8s_openapi::DeepMerge::merge_from(&mut merged, next);
        assert!(secret::stored_authority(&merged) == steady);
    }
}

#[test]
fn the_internal_leaf_changes_whenever_anything_mounted_does() {
    let (cluster, internal, clients) = (cluster(json!({})), authority(), authority());
    let trusting =
        CertificateAuthority { stage: Stage::Trusting(authority().signer), ..clients.clone() };
    let (one, two) = (["a".to_owned()].into(), ["a".to_owned(), "b".to_owned()].into());
    let build = |stored, clients, hosts, on| {
        let sources = secret::Sources {
            internal: &internal,
            clients,
            hosts,
            credentials: &Default::default(),
            now: crate::fixtures::on(on),
        };
        secret::mounted(&cluster, Component::Broker, stored, &sources).unwrap()
    };
    let first = build(None, &clients, Some(&one), 0);
    for (clients, hosts, on, changed) in [
        (&clients, Some(&one), 100, ""),
        (&clients, None, 100, ""),
        (&clients, Some(&two), 1, "listener.crt listener.key tls.crt tls.key"),
        (&clients, None, 130, "listener.crt listener.key tls.crt tls.key"),
        (&trusting, Some(&one), 1, "clients-ca.crt tls.crt tls.key"),
    ] {
        let mut files = build(Some(&first), clients, hosts, on).data.unwrap();
        files.retain(|name, bytes| first.data.as_ref().unwrap()[name] != *bytes);
        assert_eq!(Vec::from_iter(files.into_keys()).join(" "), changed);
    }
}

#[test]
fn the_name_that_coordinators_resolve_leads_to_every_broker_whatever_the_listeners() {
    let external = json!([{ "name": "out", "port": 9096, "type": "NodePort", "tls": {},
        "authentication": { "type": "Scram" } }]);
    for listeners in [json!([]), external] {
        let cluster = cluster(json!({ "listeners": listeners }));
        let services = [service::brokers(&validate(&cluster).unwrap())];
        let is_named = |service: &&k8s_openapi::api::core::v1::Service| {
            format!("{}.shop.svc", service.name_any()) == brokers_host("events", "shop")
        };
        let spec = services.iter().find(is_named).unwrap().spec.clone().unwrap();
        assert_eq!(spec.cluster_ip.as_deref(), Some("None"));
        assert_eq!(spec.publish_not_ready_addresses, Some(true));
        assert_eq!(spec.selector, Some(Component::Broker.selector_labels(&cluster)));
    }
    // Coordinators of every release resolve this very name.
    assert_eq!(brokers_host("events", "shop"), "events-brokers.shop.svc");
}

#[test]
fn a_bucket_changes_no_pod() {
    let bucket = json!({ "url": "s3://a", "credentialsSecretRef": { "name": "keys" } });
    let spec = json!({ "objectStorage": bucket, "restore": { "mode": "TakeOver" } });
    assert_eq!(templates(spec), templates(json!({})));
}

#[test]
fn coordinators_take_a_service_account_and_their_old_one_keeps_its_role_meanwhile() {
    let labels = json!({ "azure.workload.identity/use": "true", COMPONENT_LABEL: "other" });
    let template =
        json!({ "metadata": { "labels": labels }, "spec": { "serviceAccountName": "new" } });
    let spec = json!({ "coordinator": { "podTemplate": template } });
    let [broker, coordinator] = templates(spec.clone());
    assert_eq!(broker, templates(json!({}))[0]);
    assert_eq!(coordinator["spec"]["serviceAccountName"], "new");
    let labels = &coordinator["metadata"]["labels"];
    assert_eq!(labels["azure.workload.identity/use"], "true");
    assert_eq!(labels[COMPONENT_LABEL], "coordinator");

    let running = crate::fixtures::parse(json!({ "containers": [], "serviceAccountName": "old" }));
    let subjects = rbac::binding(&cluster(spec), &[&running]).subjects.unwrap();
    let names = Vec::from_iter(subjects.into_iter().map(|subject| subject.name));
    assert_eq!(names, ["events-coordinator", "new", "old"]);
}
