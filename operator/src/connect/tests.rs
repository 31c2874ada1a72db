use hyper::StatusCode;
use k8s_openapi::ByteString;
use kube::Resource;
use serde_json::{Value, json};

use super::*;
use crate::condition::Condition;
use crate::fixtures::{self, parse};
use crate::objects::connect::files::REVISION_ANNOTATION;
use crate::objects::connect::{deployment, files};
use crate::objects::secret::Files;

pub(crate) const PASSWORD: &str = "hunter2 & <$ons>";

pub(crate) fn connect(mut spec: Value) -> StreamConnect {
    spec["clusterRef"]["name"] = json!("events");
    let metadata = json!({ "name": "pipes", "namespace": "shop", "uid": "connect-uid" });
    parse(json!({ "metadata": metadata, "spec": spec }))
}

fn secret(name: &str, files: &[(&str, &str)]) -> Secret {
    let data = files.iter().map(|&(key, text)| (key.to_owned(), ByteString(text.into())));
    Secret { data: Some(data.collect()), ..parse(json!({ "metadata": { "name": name } })) }
}

fn files_with(connect: &StreamConnect, password: &str, live: Option<&Secret>) -> Secret {
    let properties = "bootstrap.servers=events:9092\nsasl.jaas.config=own-login\n".to_owned();
    let access = ClientSettings { properties, credentials: Some("own-login".into()) };
    let listed = [secret("db", &[("pass_word", password), ("ca.crt", "public")])];
    files::build(connect, &connect.declared().unwrap(), &access, &listed, live)
}

/// Worker N is at 127.0.0.N, counted from 1. Its flag says whether it has the current files.
pub(crate) fn workers(are_current: &[bool]) -> Workers {
    let files = files_with(&connect(json!({})), PASSWORD, None);
    let pod = |(&is_current, number): (&bool, u8)| {
        let revision = if is_current { &files.annotations()[REVISION_ANNOTATION] } else { "old" };
        let annotations = json!({ REVISION_ANNOTATION: revision });
        parse(json!({
            "metadata": { "name": format!("worker-{number}"), "annotations": annotations },
            "status": { "phase": "Running", "podIPs": [{ "ip": format!("127.0.0.{number}") }] },
        }))
    };
    Workers::new(&are_current.iter().zip(1..).map(pod).collect::<Vec<_>>(), Some(&files))
}

#[test]
fn every_client_gets_the_credentials_and_the_spec_overrides_defaults() {
    let config = json!({ "group.id": "a\\b", "config.providers": "vault" });
    let files = Files::of(&files_with(&connect(json!({ "config": config })), PASSWORD, None));
    let settings: Vec<_> = files.get("worker.properties").unwrap().lines().collect();
    for line in [
        r"group.id=a\\b",
        "offset.storage.topic=pipes-connect-offsets",
        "config.providers=secret,vault",
        "config.providers.secret.param.allowed.paths=/etc/millrace/secrets",
        "sasl.jaas.config=own-login",
        "producer.sasl.jaas.config=own-login",
        "consumer.sasl.jaas.config=own-login",
        "admin.sasl.jaas.config=own-login",
    ] {
        assert!(settings.contains(&line), "{line} in {settings:?}");
    }
    let pattern = r#""hunter2\u0020\u0026\u0020\u003c\u0024ons\u003e|own\u002dlogin""#;
    assert!(files.get("log4j2.xml").unwrap().contains(pattern));
}

#[test]
fn workers_are_replaced_when_a_file_changes_and_only_then() {
    let connect = connect(json!({}));
    let pods = |files| deployment::build(&connect, &connect.declared().unwrap(), &files).spec;
    let first = files_with(&connect, "one-password", None);
    assert_eq!(pods(files_with(&connect, "one-password", Some(&first))), pods(first.clone()));
    assert_ne!(pods(files_with(&connect, "another", Some(&first))), pods(first));
}

#[test]
fn a_pod_mounts_each_file_and_keeps_its_labels_against_the_template() {
    let template = json!({
        "metadata": { "labels": { CONNECT_LABEL: "other", "team": "data" } },
        "spec": { "containers": [{ "name": "connect", "env": [{ "name": "A" }] }] },
    });
    let resources = json!({ "limits": { "memory": "2Gi" } });
    let connect =
        connect(json!({ "podTemplate": template, "resources": resources, "jvmOptions": ["-Da"] }));
    let files = files_with(&connect, PASSWORD, None);
    let built = json!(deployment::build(&connect, &connect.declared().unwrap(), &files));
    assert!(!built.to_string().contains("hunter2"));
    let pod = &built["spec"]["template"];
    let labels = &pod["metadata"]["labels"];
    assert_eq!([&labels[CONNECT_LABEL], &labels["team"]], ["pipes", "data"]);
    let container = &pod["spec"]["containers"][0];
    assert_eq!(container["env"][0]["name"], "A");
    assert_eq!([&container["args"][0], &container["args"][5]], ["-XX:MaxRAMPercentage=70", "-Da"]);
    let mounts = container["volumeMounts"].as_array().unwrap();
    let expected = [
        "/etc/millrace/secrets/db/ca.crt",
        "/etc/millrace/secrets/db/pass_word",
        "/etc/millrace/connect/log4j2.xml",
        "/etc/millrace/connect/worker.properties",
        "/tmp",
    ];
    assert_eq!(mounts.iter().map(|mount| &mount["mountPath"]).collect::<Vec<_>>(), expected);
}

#[test]
fn only_workers_and_the_operator_reach_the_rest_api() {
    let policy = json!(objects::policy(&connect(json!({})), "home"));
    let workers = json!({ "matchLabels": {
        CONNECT_LABEL: "pipes", "app.kubernetes.io/component": "connect",
    }});
    let operator = json!({
        "namespaceSelector": { "matchLabels": { "kubernetes.io/metadata.name": "home" } },
        "podSelector": { "matchLabels": {
            "app.kubernetes.io/name": "millrace", "app.kubernetes.io/component": "operator",
        }},
    });
    let ports = json!([{ "port": 8083, "protocol": "TCP" }]);
    let ingress = json!([{ "from": [{ "podSelector": workers }, operator], "ports": ports }]);
    assert_eq!((&policy["spec"]["podSelector"], &policy["spec"]["ingress"]), (&workers, &ingress));
}

#[test]
fn without_a_user_an_open_listener_is_used_and_an_internal_one_first() {
    let settings = |listeners: Value| {
        let mut cluster = fixtures::cluster(json!({ "listeners": listeners }));
        cluster.status = Some(parse(json!({
            "certificates": { "clientsCa": "our\nCA" },
            "listeners": [
                { "name": "plain", "bootstrapServers": "plain:1" },
                { "name": "tls", "bootstrapServers": "tls:1", "tls": true },
            ],
        })));
        client_settings::anonymous(&cluster)
            .map(|settings| settings.properties)
            .map_err(|condition| condition.reason)
    };
    assert_eq!(settings(json!([])).unwrap(), "bootstrap.servers=plain:1\n");
    let outer = json!({ "name": "plain", "port": 1, "type": "NodePort" });
    let expected = "bootstrap.servers=tls:1\nsecurity.protocol=SSL\nssl.truststore.type=PEM\n\
                    ssl.truststore.certificates=our\\nCA\n";
    assert_eq!(settings(json!([outer, { "name": "tls", "port": 2 }])).unwrap(), expected);
    assert_eq!(settings(json!([{ "name": "new", "port": 1 }])), Err("AwaitingCluster"));
    let closed = json!([{ "name": "plain", "port": 1, "authentication": { "type": "Scram" } }]);
    assert_eq!(settings(closed), Err("ListenerNotFound"));
}

#[test]
fn a_secret_that_only_has_the_users_name_is_not_used() {
    let user = fixtures::user(json!({}));
    let mut secret = secret("alice", &[("client.properties", "a=b\n"), ("tls.key", "private")]);
    assert!(client_settings::of_user(&user, &secret).is_none());
    secret.owner_references_mut().extend(user.controller_owner_ref(&()));
    assert_eq!(client_settings::of_user(&user, &secret).unwrap().credentials.unwrap(), "private");
}

#[test]
fn each_line_of_a_value_is_hidden_and_the_longest_first() {
    let redactor = Redactor::new(["pass", "password\n", "{\n  first line\r\n  second\n}", "1"]);
    let redacted = redactor.redact("password, pass, {first line} and second at 1");
    assert_eq!(redacted, "[hidden], [hidden], {[hidden]} and [hidden] at 1");
    assert_eq!(Redactor::new(["1"]).java_pattern(), None);
}

#[test]
fn a_rejection_is_quoted_without_secrets_and_not_at_all_if_they_are_unknown() {
    let interpreted = |are_current: &[bool], status: u16, message: &str| {
        let (status, body) = (StatusCode::from_u16(status).unwrap(), json!({ "message": message }));
        let condition =
            RestClient(&workers(are_current)).interpret(status, body.to_string().into());
        condition
            .map(|_| ())
            .map_err(|condition| (condition.reason, condition.message))
            .unwrap_err()
    };
    let invalid =
        format!("1 error(s):\nBad {PASSWORD}\nYou can also find the above list of errors");
    let expected =
        ("InvalidConfig", "Connect rejected the request: 1 error(s): Bad [hidden]".to_owned());
    assert_eq!(interpreted(&[true], 400, &invalid), expected);
    assert!(interpreted(&[true, false], 400, "Bad old-password").1.contains("(not shown until"));
    let absent = "Failed to find any class that implements Connector and which name matches Tap, \
                  available connectors are: PluginDesc{klass=class a.B, name='a.B', \
                  typeName='sink'}, PluginDesc{klass=class a.C, name='a.C', typeName='sink'}";
    let expected = "spec.class is not in the workers' image, which has: a.B, a.C";
    assert_eq!(interpreted(&[true], 400, absent), ("ClassNotFound", expected.to_owned()));
    assert_eq!(interpreted(&[true], 409, "a rebalance is expected").0, "AwaitingWorkers");
}

#[test]
fn a_key_that_someone_else_adds_to_the_files_rolls_nothing() {
    let connect = connect(json!({}));
    let mut live = files_with(&connect, PASSWORD, None);
    live.data.get_or_insert_default().insert("added".into(), ByteString::default());
    let next = files_with(&connect, PASSWORD, Some(&live));
    assert_eq!(next.annotations()[REVISION_ANNOTATION], live.annotations()[REVISION_ANNOTATION]);
}

#[test]
fn nothing_is_quoted_while_a_stopping_worker_holds_earlier_values() {
    let files = files_with(&connect(json!({})), PASSWORD, None);
    let metadata = json!({ "name": "old", "deletionTimestamp": "2026-01-01T00:00:00Z" });
    let pod = parse(json!({ "metadata": metadata, "status": { "phase": "Running" } }));
    let workers = Workers::new(&[pod], Some(&files));
    assert!(workers.are_current() && !workers.quote(None, "an old password").contains("password"));
}

/// Nothing exists but an anonymous cluster with this condition.
fn observed(condition: Condition) -> Observed {
    let mut cluster = fixtures::cluster(json!({}));
    let listeners = json!([{ "name": "plain", "bootstrapServers": "plain:1" }]);
    let status = cluster.status.insert(parse(json!({ "listeners": listeners })));
    condition.record(&mut status.progress, 1, fixtures::day(0));
    Observed {
        cluster: Some(cluster),
        deployment: Ok(None),
        user: Ok(Default::default()),
        listed_secrets: Vec::new(),
        files: Ok(None),
    }
}

fn plan_for(spec: Value, observed: Observed) -> Result<Plan, &'static str> {
    let connect = connect(spec);
    let plan = plan::plan(&connect, &plan::validate(&connect).unwrap(), observed, "home");
    plan.map_err(|condition| condition.reason)
}

#[test]
fn only_the_first_workers_wait_for_the_cluster_to_serve() {
    let rolling = || observed(Condition::waiting("RollingRestart", ""));
    assert_eq!(plan_for(json!({}), rolling()).err(), Some("AwaitingCluster"));
    assert!(
        plan_for(json!({}), Observed { deployment: Ok(Some(Deployment::default())), ..rolling() })
            .is_ok()
    );
    assert!(plan_for(json!({}), observed(Condition::stalled("DataLost", ""))).is_ok());
}

#[test]
fn the_most_basic_obstacle_is_reported() {
    let spec = json!({ "secrets": [{ "name": "db" }] });
    let blocked = || Observed {
        listed_secrets: vec![Ok(None)],
        files: Err(Condition::stalled("NameTaken", "")),
        ..observed(Condition::ready(""))
    };
    let with_user = json!({ "userRef": { "name": "alice" }, "secrets": [{ "name": "db" }] });
    let listed_secrets = vec![Ok(Some(secret("db", &[])))];
    for (spec, observed, reason) in [
        (&with_user, Observed { cluster: None, ..blocked() }, "ClusterNotFound"),
        (&with_user, blocked(), "UserNotFound"),
        (&spec, blocked(), "SecretNotFound"),
        (&spec, Observed { listed_secrets, ..blocked() }, "NameTaken"),
    ] {
        assert_eq!(plan_for(spec.clone(), observed).err(), Some(reason));
    }
}

#[test]
fn the_pods_are_counted_even_if_the_spec_is_not_applied() {
    let connect = fixtures::paused(connect(json!({})));
    let paused = plan::validate(&connect).err().unwrap();
    let report = plan::report(&connect, Err(paused), &[Pod::default()]);
    let counts = (report.status.replicas, report.status.ready_replicas);
    assert_eq!((report.condition.reason, counts), ("Paused", (Some(1), Some(0))));
}
