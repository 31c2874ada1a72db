//! Loading resources from files.

use std::fs;

use millrace_crds::manifest::{Diagnostic, Loaded, Manifests, load};
use millrace_crds::{DeclaredTopic, StreamUser};
use millrace_metadata::object_storage::RestoreMode;
use serde_json::json;

fn load_files(files: &[(&str, &[u8])]) -> Result<Manifests, Diagnostic> {
    let directory = tempfile::tempdir().unwrap();
    for (name, bytes) in files {
        fs::write(directory.path().join(name), bytes).unwrap();
    }
    load(&[directory.path()])
}

fn resource(kind: &str, name: &str, spec: &str) -> String {
    format!("apiVersion: millrace.dev/v1\nkind: {kind}\nmetadata:\n  name: {name}\nspec: {spec}\n")
}

fn cluster(spec: &str) -> String {
    resource("StreamCluster", "events", spec)
}

fn topic(name: &str, fields: &str) -> String {
    resource("StreamTopic", name, &format!("{{clusterRef: {{name: events}}, {fields}}}"))
}

fn topic_names(manifests: &Manifests) -> Vec<String> {
    manifests.topics.iter().map(|topic| topic.resource.topic_name()).collect()
}

#[test]
fn the_examples_load() {
    let examples = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/examples");
    let manifests = load(&[examples, &format!("{examples}/topic.yaml")]).unwrap();
    let spec = &manifests.clusters[0].resource.spec;
    assert_eq!((spec.replicas, spec.storage.size.bytes()), (3, Some(100 << 30)));
    assert_eq!(spec.coordinator.replicas, 2);
    let declared: Vec<_> =
        manifests.topics.iter().map(|topic| topic.resource.declared().unwrap()).collect();
    let orders = DeclaredTopic {
        name: "orders".into(),
        partitions: Some(12),
        replication_factor: Some(3),
        config: [("retention.ms".into(), "604800000".into())].into(),
    };
    assert_eq!(declared, [orders]);
}

#[test]
fn the_secured_example_loads() {
    let example = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/examples/secured");
    let manifests = load(&[example]).unwrap();
    assert!(manifests.clusters[0].resource.spec.authenticates_all());
    let rules = |user: &Loaded<StreamUser>| user.resource.declared().unwrap().rules.len();
    assert_eq!(manifests.users.iter().map(rules).collect::<Vec<_>>(), [0, 3]);
}

#[test]
fn a_bucket_is_normalized_for_the_coordinator() {
    let text = cluster(
        "{restore: {mode: ReadOnly}, objectStorage: {url: gs://a/b/, \
         endpoint: 'http://[::1]:9000/', credentialsSecretRef: {name: a}}}",
    );
    let manifests = load_files(&[("a.yaml", text.as_bytes())]).unwrap();
    let declared = manifests.clusters[0].resource.spec.declared_object_storage().unwrap().unwrap();
    assert_eq!((declared.backup_interval_ms, declared.restore()), (10_000, RestoreMode::ReadOnly));
    let location = declared.location.unwrap();
    assert_eq!((&*location.url, &*location.endpoint), ("gs://a/b", "http://[::1]:9000"));
    assert!(!location.uses_ambient_credentials);
}

#[test]
fn documents_lists_and_json_load_in_order_and_other_kinds_are_skipped() {
    let yaml = format!(
        "# a comment\n---\n{}---\n---\napiVersion: v1\nkind: Namespace\n---\n{}",
        topic("a", "config: null"),
        topic("b", "<<: {topicName: B_b}")
    );
    let json = |name| {
        format!(
            "{{\n\t\"apiVersion\": \"millrace.dev/v1\", \"kind\": \"StreamTopic\", \"metadata\": \
             {{\"name\": \"{name}\"}}, \"spec\": {{\"clusterRef\": {{\"name\": \"events\"}}}}, \
             \"status\": {{\"later\": 1}}}}"
        )
    };
    let stream = format!("{}\n{{\"kind\": \"List\", \"items\": [{}]}}", json("c"), json("d"));
    let manifests = load_files(&[
        ("2.json", stream.as_bytes()),
        ("1.yml", yaml.as_bytes()),
        ("kustomization.yaml", b"resources: [1.yml]"),
        ("README.md", b"}{"),
    ])
    .unwrap();
    assert_eq!(topic_names(&manifests), ["a", "B_b", "c", "d"]);
    assert_eq!(manifests.skipped[0].resource, "Namespace");
}

#[test]
fn windows_encodings_load() {
    let text = format!("\u{feff}{}", topic("orders", "").replace('\n', "\r\n"));
    let little: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let big: Vec<u8> = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
    for bytes in [text.as_bytes(), &little, &big] {
        assert_eq!(topic_names(&load_files(&[("a.yaml", bytes)]).unwrap()), ["orders"]);
    }
}

#[test]
fn bad_input_is_rejected_with_its_file_and_cause() {
    let named = |name: &str| resource("StreamCluster", name, "{}");
    let listeners = |items: &str| cluster(&format!("{{listeners: [{items}]}}"));
    let sharing = |prefixes: &str| {
        cluster(&format!("{{allowedNamespaces: [{{name: a, prefixes: [{prefixes}]}}]}}"))
    };
    let bucket = |fields: &str| cluster(&format!("{{objectStorage: {{{fields}}}}}"));
    let ambient = |fields: &str| bucket(&format!("ambientCredentials: true, {fields}"));
    let user = |fields: &str| topic("a", fields).replace("StreamTopic", "StreamUser");
    let acl = |fields: &str| user(&format!("acls: [{{operations: [Read], {fields}}}]"));
    for (text, cause) in [
        (topic("a", "partitons: 3"), r#""a": spec.partitons is unknown: did you mean partitions?"#),
        (topic("a", "partitions: 0"), "spec.partitions must be at least 1, not 0"),
        (topic("a", "partitions: 4294967297"), "spec.partitions must be at most 2147483647"),
        (topic("a", "partitions: many"), r#"spec.partitions must be an integer, not "many""#),
        (topic("a", "deletionPolicy: Keep"), r#"must be "Retain" or "Delete", not "Keep""#),
        (topic("a", "topicName: a/b"), "spec.topicName must match"),
        (topic("a", &format!("topicName: {}", "a".repeat(250))), "at most 249 characters"),
        (topic(&"a".repeat(250), ""), "at most 249 characters"),
        (topic("a", "config: {cleanup.policy: [compact]}"), r#""cleanup.policy" must be a string"#),
        (topic("My_Topic", ""), "metadata.name must be a lowercase DNS name"),
        (topic("", ""), "document 1: metadata.name is missing"),
        (topic("a\n  lables: {}", ""), "metadata.lables is unknown: did you mean labels?"),
        (topic("a\n  labels: {on call: x}", ""), "a key is at most 63"),
        (topic("a\n  labels: {paged: yes}", ""), "must be a string, not true: put it in quotes"),
        (topic("a", "partitions: '3'"), "takes it only without quotes"),
        (topic("a", "config: {retention.sm: 1}"), r#"the nearest valid key is "retention.ms""#),
        (topic("a", "") + "---\n" + &topic("b", "topicName: a"), r#""a" also declares "a""#),
        (topic("a", "").replace("millrace.dev", "milrace.dev"), "apiVersion must be"),
        (cluster("{storage: {size: 0}}"), "spec.storage.size: the size must be more than zero"),
        (user("authentication: {passwordSecretRef: {name: a}}"), "creates for this user"),
        (topic("a", "").replace("/v1", "/v2"), r#"apiVersion must be "millrace.dev/v1""#),
        (topic("a", "") + "partitions: 3", "partitions is unknown: the choices are"),
        (topic("a", "partitions: 1, partitions: 2"), "duplicate entry"),
        (topic("a", "") + "---\n" + &topic("a", ""), r#""a": the resource is declared twice"#),
        (resource("StreamTopic", "a", "{}"), "spec.clusterRef is missing"),
        (named(&"a".repeat(41)), "at most 40 characters"),
        (named("1st"), "start with a letter"),
        (named("a.b"), "lowercase letters, digits or '-'"),
        (cluster("{storage: {size: 10GB}}"), "spec.storage.size must match"),
        (bucket("url: s3://a"), "exactly one of credentialsSecretRef and"),
        (bucket("url: s3://a, ambientCredentials: false"), "exactly one of"),
        (ambient("url: s3://a, credentialsSecretRef: {name: a}"), "exactly one of"),
        (ambient("url: 'file:///a'"), "url must be s3://BUCKET/PREFIX"),
        (ambient("url: 's3://key:secret@a'"), "url must be s3://BUCKET/PREFIX"),
        (ambient("url: s3://a/../b"), "spec.objectStorage: no part of a bucket's URL"),
        (ambient("url: s3://a, endpoint: 'minio:9000'"), "endpoint must be an http://"),
        (ambient("url: s3://a, endpoint: 'https://key:secret@a'"), "without a user"),
        (ambient("url: s3://a, backupInterval: 0s"), "backupInterval must match"),
        (ambient("url: s3://a, backupInterval: 2h"), "backupInterval must match"),
        (cluster("{restore: {mode: TakeOver}}"), "restore needs objectStorage"),
        (cluster("{restore: {}}"), "spec.restore.mode is missing"),
        (
            cluster(
                "{coordinator: {podTemplate: {spec: {containers: [{name: coordinator, image: a}]}}}}",
            ),
            "spec.coordinator.podTemplate: the coordinators' image is set by spec.image",
        ),
        (cluster("{tolerations: [{kye: a}]}"), "spec.tolerations[0].kye is unknown"),
        (cluster("{nodeSelector: {ssd: true}}"), "spec.nodeSelector.ssd must be a string"),
        (
            cluster("{podTemplate: {spec: {containers: [{name: broker, evn: []}]}}}"),
            r#"spec.podTemplate: unknown field "spec.containers[0].evn""#,
        ),
        (cluster("{networkPolicy: {clients: [{}]}}"), "clients: a peer needs either"),
        (
            cluster("{networkPolicy: {metrics: [{ipBlock: {cidr: 10.0.0.0}}]}}"),
            r#"metrics: "10.0.0.0" is not an address range"#,
        ),
        (
            cluster(
                "{networkPolicy: {clients: [{podSelector: {matchExpressions: [{key: a, operator: in}]}}]}}",
            ),
            "spec.networkPolicy.clients: ",
        ),
        (listeners("{name: a, port: 1, type: NodePort}"), "must state authentication.type"),
        (listeners("{name: a, port: 1, authentication: {type: MutualTls}}"), "needs tls"),
        (listeners("{name: a, port: 1}, {name: a, port: 2}"), "[1].name is the same as an earlier"),
        (
            listeners("{name: a, port: 1}, {name: b, port: 1}"),
            "spec.listeners: each listener needs",
        ),
        (resource("StreamConnect", "a.b", "{clusterRef: {name: e}}"), "at most 40 characters"),
        (
            resource(
                "StreamMirror",
                &"a".repeat(64),
                "{clusterRef: {name: e}, source: {bootstrapServers: a}}",
            ),
            "at most 63 characters",
        ),
        (topic("a", "config: {retention.ms: .inf}"), "only finite numbers"),
        (topic("a", "<<: 1"), "must be a map or a list of maps"),
        ("[".repeat(200), "is not YAML or JSON"),
        (listeners("{name: a, port: 9093}, {name: b, port: 19093}"), "the pods' port 19093"),
        (listeners("{name: a, port: 1, advertisedHost: kafka}"), "would share an address"),
        (listeners("{name: a, port: 1, advertisedHost: '{id}..a'}"), r#"gives "0..a""#),
        (listeners("{name: a, port: 1, advertisedPort: '65534+{id}'}"), "broker 2 no port"),
        (listeners("{name: a, port: 1, advertisedPort: 4294967297}"), "broker 0 no port"),
        (cluster("{superUsers: ['User:admin']}"), "spec.superUsers[0] must match"),
        (cluster("{clientQuotas: [{producerByteRate: 0}]}"), "[0]: producerByteRate must be"),
        (cluster("{clientQuotas: [{clientId: a}, {clientId: a}]}"), "[1]: an earlier entry"),
        (sharing("a-"), "needs listeners that all authenticate"),
        (sharing(""), "prefixes must have 1 to 64 items"),
        (sharing("''"), "prefixes[0] must match"),
        (sharing("'*'"), "prefixes[0] must match"),
        (sharing("_"), "prefixes[0] must match"),
        (user("userName: ANONYMOUS"), "is reserved"),
        (user("authentication: {type: MutualTls, passwordSecretRef: {name: a}}"), "only with"),
        (user("quotas: {consumerByteRate: -1}"), "spec.quotas: consumerByteRate must be"),
        (acl("resource: {type: Group}"), "spec.acls[0].resource: a resource needs a name"),
        (acl("resource: {type: Cluster, name: events}"), r#"is "kafka-cluster""#),
        (acl("resource: {type: Topic, name: 'a-*'}"), "use patternType Prefixed"),
        (acl("resource: {type: Cluster}, host: 10.0.0"), "must be an IP address"),
        ("just words".to_owned(), "document 1: kind is missing"),
        ("kind: [".to_owned(), "is not YAML or JSON"),
    ] {
        let message = load_files(&[("bad.yaml", text.as_bytes())]).unwrap_err().to_string();
        assert!(message.contains("bad.yaml") && message.contains(cause), "{cause}: {message}");
    }
}

#[test]
fn what_cannot_be_read_is_named() {
    let message = |result: Result<Manifests, Diagnostic>| result.unwrap_err().to_string();
    assert!(message(load(&["no-such.yaml"])).starts_with(r#""no-such.yaml": cannot read it"#));
    assert!(message(load_files(&[])).contains("holds no .yaml"));
    assert!(message(load_files(&[("a.yaml", b"\n\xe9t")])).ends_with("2: save the file as UTF-8"));
}

#[test]
fn a_misspelled_kind_and_an_empty_file_are_errors() {
    let misspelled = resource("Streamtopic", "orders", "{}");
    for (text, cause) in
        [(&*misspelled, "did you mean StreamTopic?"), ("# gone\n", "declares no resource")]
    {
        let message = load_files(&[("a.yaml", text.as_bytes())]).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn unquoted_scalars_mean_what_they_mean_to_kubernetes() {
    let spec = "partitions: 010, replicationFactor: 3.0, topicName: 'on', \
                config: {retention.ms: 1_000, segment.ms: \"2000\", preallocate: &flag no}";
    let manifests = load_files(&[("a.yaml", topic("a", spec).as_bytes())]).unwrap();
    let config = [("preallocate", "false"), ("retention.ms", "1000"), ("segment.ms", "2000")];
    let expected = DeclaredTopic {
        name: "on".into(),
        partitions: Some(8),
        replication_factor: Some(3),
        config: config.map(|(key, value)| (key.into(), value.into())).into(),
    };
    assert_eq!(manifests.topics[0].resource.declared().unwrap(), expected);
}

/// The expected values are those that kubectl sends.
#[test]
fn scalars_and_merge_keys_convert_as_in_kubectl() {
    let config = |entries: &str| {
        let spec = format!("{{connectRef: {{name: c}}, class: C, config: {{{entries}}}}}");
        let text = resource("StreamConnector", "a", &spec);
        let manifests = load_files(&[("a.yaml", text.as_bytes())]).unwrap();
        serde_json::to_value(&manifests.connectors[0].resource.spec.config).unwrap()
    };
    for (scalar, expected) in [
        ("yes", json!(true)),
        ("On", json!(true)),
        ("n", json!(false)),
        ("OFF", json!(false)),
        ("'no'", json!("no")),
        ("!!str off", json!("off")),
        ("0755", json!(493)),
        ("-010", json!(-8)),
        ("089", json!(89)),
        ("0x1f", json!(31)),
        ("1_000", json!(1000)),
        ("-1_000", json!(-1000)),
        ("1.10", json!(1.1)),
        ("4.1.1", json!("4.1.1")),
        ("1e+06", json!(1_000_000)),
        ("123e456", json!("123e456")),
        ("12:30", json!("12:30")),
        ("2026-01-31", json!("2026-01-31")),
    ] {
        assert_eq!(config(&format!("é: é, a: {scalar}"))["a"], expected, "{scalar}");
    }
    for (entries, expected) in [
        ("on: a, 010: b", json!({"true": "a", "8": "b"})),
        ("a: &flag no, b: *flag", json!({"a": false, "b": false})),
        ("<<: {a: 1, b: 1}, a: 2", json!({"a": 2, "b": 1})),
        ("a: 2, <<: {a: 1}", json!({"a": 1})),
        ("<<: [{a: 1}, {a: 2, b: 2}]", json!({"a": 1, "b": 2})),
        ("<<: {<<: {a: 1}}, <<: {b: 2}", json!({"a": 1, "b": 2})),
    ] {
        assert_eq!(config(entries), expected, "{entries}");
    }
}

#[test]
fn a_file_may_hold_thousands_of_documents() {
    let namespaces = "---\napiVersion: v1\nkind: Namespace\n".repeat(2000);
    assert_eq!(load_files(&[("a.yaml", namespaces.as_bytes())]).unwrap().skipped.len(), 2000);
}

#[test]
fn a_warning_names_the_line_of_its_setting() {
    let text = cluster("\n  config:\n    num.partitions: 2\n    num.io.threads: 8");
    let warnings = load_files(&[("a.yaml", text.as_bytes())]).unwrap().warnings;
    assert_eq!(Vec::from_iter(warnings.iter().map(|warning| warning.line)), [Some(8)]);
}

#[test]
fn network_policy_peers_are_validated_as_by_the_api_server() {
    let load_peer = |peer: &str| {
        let text = cluster(&format!("{{networkPolicy: {{clients: [{{{peer}}}]}}}}"));
        load_files(&[("a.yaml", text.as_bytes())])
    };
    let labels = |labels: &str| format!("namespaceSelector: {{matchLabels: {{{labels}}}}}");
    let expression = |fields: &str| format!("podSelector: {{matchExpressions: [{{{fields}}}]}}");
    let except = |range: &str| format!("ipBlock: {{cidr: 10.0.0.0/8, except: ['{range}']}}");
    for peer in [
        labels("kubernetes.io/metadata.name: Shop_1.a, empty: ''"),
        expression("key: a, operator: NotIn, values: [b, '']"),
        expression("key: a, operator: Exists, values: []"),
        except("10.1.0.0/16"),
    ] {
        load_peer(&peer).expect(&peer);
    }
    for (peer, cause) in [
        (labels("team: a b"), r#"the value "a b" of the label "team" is invalid"#),
        (labels("team: 'shop-*'"), "the value"),
        (labels(&format!("team: {}", "a".repeat(64))), "the value"),
        (labels("team: yes"), "expected a string"),
        (labels("a/b/c: d"), r#"the label key "a/b/c" is invalid"#),
        (expression("key: a, operator: In, values: [b, -c]"), r#"the value "-c""#),
        (expression("key: a b, operator: Exists"), "the label key"),
        (expression("key: a, operator: In, values: []"), "needs at least one value"),
        (expression("key: a, operator: Exists, values: [b]"), "takes no values"),
        (except("11.0.0.0/16"), "must be a smaller range"),
        (except("10.0.0.0/8"), "must be a smaller range"),
        (except("fd00::/16"), "must be a smaller range"),
    ] {
        let error = load_peer(&peer).unwrap_err();
        assert!(error.cause.contains(cause), "{peer}: {error}");
    }
}

#[test]
fn an_error_names_its_line() {
    let block =
        |kind, spec: &str| resource(kind, "b", &format!("\n  clusterRef:\n    name: e{spec}"));
    let acls = "\n  acls:\n    - resource: {type: Cluster}\n      operations: [Read]\n    - resource: {type: Cluster}\n";
    let item = |spec| format!("  - {}", block("StreamTopic", spec).replace('\n', "\n    "));
    for (text, marked) in [
        (block("StreamTopic", "\n  partitions: 1\n  partitons: 0"), "partitons"),
        (block("StreamTopic", "\n  config:\n    segment.ms: 1\n    segment.sm: 1"), "segment.sm"),
        (
            block(
                "StreamUser",
                &format!("{acls}      operations:\n        - Read\n        - Rite"),
            ),
            "Rite",
        ),
        (
            block("StreamTopic", "\n  config:\n    segment.ms: 1\n    retention.ms: [1]"),
            "retention.ms",
        ),
        (block("StreamTopic", "\n  partitions: 1\n  partitions: 2"), "partitions: 2"),
        (
            block(
                "StreamUser",
                "\n  acls:\n    - operations: [Read]\n      resource: {type: Group}",
            ),
            "Group",
        ),
        (resource("StreamCluster", "1st", "{}"), "1st"),
        (format!("kind: List\nitems:\n{}\n{}", item(""), item("\n  partitions: 0")), "partitions"),
        ("kind: a\nspec:\n\t- b".to_owned(), "- b"),
    ] {
        let text = format!("# one\r\n{}---\n\n{text}", topic("a", ""))
            .replace("\r\n", "\n")
            .replace('\n', "\r\n");
        let line = text.lines().position(|line| line.contains(marked)).unwrap() + 1;
        let error = load_files(&[("a.yaml", text.as_bytes())]).unwrap_err();
        assert_eq!(error.line, Some(line), "{error}");
    }
    let json = "{\"kind\": \"Pod\", \"apiVersion\": \"v1\"}\n{\"kind\": \"StreamUser\",\n\n\"apiVersion\": 1,\n\"a\": 1}";
    assert_eq!(load_files(&[("a.json", json.as_bytes())]).unwrap_err().line, Some(4));
}

/// Returns the client properties for a mirror and its Secret, or the error in either of them.
fn mirror_settings(fields: &str, secret: &str) -> Result<String, String> {
    let source = "source: {bootstrapServers: 'a:1', secretRef: {name: s}}";
    let text =
        resource("StreamMirror", "m", &format!("{{clusterRef: {{name: e}}, {source}, {fields}}}"))
            + &format!("\n---\n{{apiVersion: v1, kind: Secret, metadata: {{name: s}}, {secret}}}");
    let manifests = load_files(&[("a.yaml", text.as_bytes())]).map_err(|error| error.cause)?;
    manifests
        .source_properties(&manifests.mirrors[0].resource)
        .unwrap()
        .map_err(|error| error.cause)
}

#[test]
fn a_mirrors_secret_implies_its_protocol_and_no_error_quotes_it() {
    let login = "username: u, password: hunter2";
    for (keys, protocol) in [
        (login.to_owned(), "SASL_PLAINTEXT"),
        (format!("{login}, ca.crt: c"), "SASL_SSL"),
        (format!("{login}, sasl.mechanism: plain"), "SASL_SSL"),
        (
            format!("{login}, ca.crt: c, client.properties: security.protocol=SASL_PLAINTEXT"),
            "SASL_PLAINTEXT",
        ),
        ("username: u, tls.crt: c, tls.key: k".to_owned(), "SSL"),
    ] {
        let settings = mirror_settings("", &format!("stringData: {{{keys}}}")).unwrap();
        assert!(settings.contains(&format!("security.protocol={protocol}\n")), "{keys}");
    }
    for (fields, secret, cause) in [
        ("topics: {exclude: [a, '*']}", "", "spec.topics.exclude[1] must be a regular expression"),
        ("throttle: 0", "", "spec.throttle must be at least"),
        ("", "stringData: {password: hunter2}", "both username and password"),
        ("", "stringData: {other: hunter2}", "the Secret has none of"),
        ("", r#"stringData: {username: u, password: "hunter2\nx=y"}"#, "not one line"),
        ("", "data: {password: hunter2!}", "must hold base64"),
    ] {
        let error = mirror_settings(fields, secret).unwrap_err();
        assert!(error.contains(cause) && !error.contains("hunter2"), "{error}");
    }
}
