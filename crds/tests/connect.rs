//! StreamConnects and StreamConnectors in manifests.

use std::fs;

use millrace_crds::manifest::{Diagnostic, Manifests, load};

fn load_specs(
    cluster_namespace: &str,
    connect: &str,
    connector: &str,
) -> Result<Manifests, Diagnostic> {
    let connect =
        format!("clusterRef: {{name: events, namespace: {cluster_namespace}}}, {connect}");
    let text = format!(
        "{{apiVersion: millrace.dev/v1, kind: StreamConnector, metadata: {{name: tap, namespace: a}}, \
         spec: {{connectRef: {{name: pipes}}, class: Tap, {connector}}}}}\n---\n\
         {{apiVersion: millrace.dev/v1, kind: StreamConnect, metadata: {{name: pipes, namespace: a}}, \
         spec: {{{connect}}}}}"
    );
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("a.yaml"), format!("# YAML\n{text}")).unwrap();
    let manifests = load(&[directory.path()])?;
    let unlisted = manifests.unlisted_secrets().next();
    match unlisted {
        Some(error) => Err(error),
        None => Ok(manifests),
    }
}

#[test]
fn the_example_loads() {
    let example = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/examples/connect");
    let manifests = load(&[example]).unwrap();
    assert_eq!(manifests.connects[0].resource.spec.image, "apache/kafka:4.1.1");
    let config = manifests.connectors[0].resource.declared().unwrap();
    let expected =
        [("name", "license"), ("tasks.max", "1"), ("topic.creation.default.partitions", "1")];
    assert_eq!(expected.map(|(key, _)| (key, &*config[key])), expected);
}

#[test]
fn what_the_operator_would_stall_on_is_rejected_with_its_cause() {
    let secret = "secretConfig: {password: {name: db, key: a}}";
    assert!(load_specs("a", "secrets: [{name: db}]", secret).is_ok());
    let error = load_specs("b", "", "").unwrap_err();
    assert!(error.cause.contains("must be in its cluster's namespace"), "{error}");
    for (connect, connector, cause) in [
        ("config: {producer.sasl.jaas.config: a}", "", "follows from clusterRef and userRef"),
        ("config: {listeners: a}", "", r#""listeners" is managed by the operator"#),
        ("config: {a=b: c}", "", r#""a=b" is not a valid key"#),
        ("secrets: [{name: pipes-connect-files}]", "", "that the operator creates"),
        ("podTemplate: {spec: {nodeNam: a}}", "", r#"unknown field "spec.nodeNam""#),
        ("", "config: {tasks.max: 2}", r#""tasks.max" follows from spec.tasksMax"#),
        ("", "config: {topics: [a]}", r#""topics" must be a string"#),
        ("", &format!("config: {{password: a}}, {secret}"), "is in spec.config too"),
        ("", secret, r#"does not list the Secret "db""#),
    ] {
        let message = load_specs("a", connect, connector).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}
