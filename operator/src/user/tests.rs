use serde_json::{Value, json};

use super::credentials::{Credentials, RenewalParameters};
use super::plan::listener;
use super::settings::Destination;
use super::*;
use crate::fixtures::{
    authority, between, cluster, day, observed_cluster, on, parse, paused, user,
};
use crate::objects::secret::Files;
use crate::pki::Credential;

/// A cluster with these listeners, each of which has its address.
fn serving(listeners: &[(&str, &str, bool, Option<&str>)]) -> StreamCluster {
    let (mut spec, mut status) = (Vec::new(), Vec::new());
    for (name, kind, tls, own_ca) in listeners {
        spec.push(json!({ "name": name, "port": 1, "authentication": { "type": kind } }));
        status.push(json!({
            "name": name, "bootstrapServers": format!("{name}:1"), "tls": tls,
            "authentication": kind, "ownCa": own_ca,
        }));
    }
    let status = Some(parse(json!({ "listeners": status })));
    StreamCluster { status, ..cluster(json!({ "listeners": spec })) }
}

/// The Secret that a pass on that day would leave. The overlap is 10 days.
fn pass(user: &StreamUser, live: Option<&Secret>, signer: &Credential, on: u32) -> Secret {
    let cluster = serving(&[("a", "Scram", true, None), ("b", "MutualTls", true, None)]);
    let is_requested = secret::is_rotation_requested(user, live);
    let overlap = day(10).duration_since(day(0)).unsigned_abs();
    let parameters =
        RenewalParameters { signer, is_requested, overlap, now: crate::fixtures::on(on) };
    let credentials =
        credentials::renew(user, live.and_then(secret::credentials), None, &parameters).unwrap();
    let destination = Destination::new(&cluster, listener(user, &cluster).unwrap(), "CA\n".into());
    secret::build(user, live, &credentials, &destination)
}

fn rotated(user: &StreamUser, request: &str) -> StreamUser {
    let mut user = user.clone();
    user.annotations_mut().insert("millrace.dev/rotate".into(), request.into());
    user
}

fn with_certificate() -> StreamUser {
    user(json!({ "authentication": { "type": "MutualTls" } }))
}

#[test]
fn a_password_changes_only_for_each_new_request() {
    let (plain, signer) = (user(json!({})), authority().signer);
    let password = |secret: &Secret| Files::of(secret).get("password").unwrap().to_owned();
    let first = pass(&plain, None, &signer, 0);
    assert!(pass(&plain, Some(&first), &signer, 900) == first);
    let second = pass(&rotated(&plain, "x"), Some(&first), &signer, 1);
    assert_ne!(password(&second), password(&first));
    for user in [rotated(&plain, "x"), plain] {
        assert!(pass(&user, Some(&second), &signer, 2) == second);
    }

    let switched = pass(&with_certificate(), Some(&second), &signer, 3);
    let keys =
        "bootstrap.servers ca.crt client.properties librdkafka.conf tls.crt tls.key username";
    assert_eq!(Vec::from_iter(switched.data.unwrap().into_keys()).join(" "), keys);
}

#[test]
fn a_renewed_certificate_works_until_it_expires_and_a_rotated_one_for_the_overlap() {
    let (user, signer) = (with_certificate(), authority().signer);
    let working = |secret: &Secret| secret::credentials(secret).unwrap().fingerprints();
    let first = pass(&user, None, &signer, 0);
    assert!(pass(&user, Some(&first), &signer, 119) == first);
    let renewed = pass(&user, Some(&first), &signer, 300);
    let [old, new] = working(&renewed)[..] else { panic!("two are to work") };
    assert_eq!([old], *working(&first));
    assert!(pass(&user, Some(&renewed), &signer, 364) == renewed);
    assert_eq!(working(&pass(&user, Some(&renewed), &signer, 365)), [new]);

    let asking = rotated(&user, "x");
    let replaced = pass(&asking, Some(&renewed), &signer, 301);
    assert_eq!(working(&replaced)[..2], [old, new]);
    assert!(pass(&asking, Some(&replaced), &signer, 310) == replaced);
    assert_eq!(working(&pass(&asking, Some(&replaced), &signer, 311)), working(&replaced)[2..]);

    assert_eq!(working(&pass(&user, Some(&first), &authority().signer, 1)).len(), 2);
}

#[test]
fn a_clock_that_is_ahead_revokes_no_certificate() {
    let (user, signer) = (with_certificate(), authority().signer);
    let renewed = pass(&user, Some(&pass(&user, None, &signer, 0)), &signer, 300);
    let (now, overlap) = (crate::fixtures::between(300, 3000), Duration::ZERO);
    let parameters = RenewalParameters { signer: &signer, is_requested: false, overlap, now };
    let held = secret::credentials(&renewed);
    assert_eq!(held.as_ref().unwrap().fingerprints().len(), 2);
    assert!(credentials::renew(&user, held.clone(), None, &parameters).ok() == held);
}

#[test]
fn only_our_own_secret_is_claimed() {
    let owned = |kind: &str, uid: &str, is_controller: bool| {
        json!({ "annotations": { "millrace.dev/user": "alice" }, "ownerReferences": [
            { "apiVersion": "v1", "kind": kind, "name": "alice", "uid": uid, "controller": is_controller }
        ]})
    };
    let cases: [(Value, _); 8] = [
        (owned("StreamUser", "user-uid", true), None),
        (json!({ "annotations": { "millrace.dev/user": "alice" } }), None),
        (owned("StreamUser", "earlier", true), Some("AwaitingDeletion")),
        (owned("StreamCluster", "other", true), Some("NameTaken")),
        (owned("Certificate", "other", false), Some("NameTaken")),
        (json!({ "annotations": { "millrace.dev/user": "bob" } }), Some("NameTaken")),
        (json!({ "labels": { "millrace.dev/cluster": "events" } }), Some("NameTaken")),
        (json!({}), Some("NameTaken")),
    ];
    for (metadata, rejection) in cases {
        let outcome = secret::check_ownership(&user(json!({})), &parse(metadata.clone()));
        assert_eq!(outcome.err().map(|condition| condition.reason), rejection, "{metadata}");
    }
}

#[test]
fn settings_are_escaped_for_each_reader() {
    let cluster = serving(&[("a", "Scram", true, None), ("b", "Scram", true, Some("OWN\n"))]);
    let listener = listener(&user(json!({})), &cluster).unwrap();
    let destination = Destination::new(&cluster, listener, "CA\n".into());
    let credentials = Credentials::Password(r#"a"b\c é😀=#"#.into());
    assert_eq!(
        settings::java("alice", &credentials, &destination),
        r#"bootstrap.servers=a:1
security.protocol=SASL_SSL
sasl.mechanism=SCRAM-SHA-512
sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required username="alice" password="a\\"b\\\\c \u00e9\ud83d\ude00=#";
ssl.truststore.type=PEM
ssl.truststore.certificates=CA\nOWN\n
"#
    );
    assert_eq!(
        settings::librdkafka("alice", &credentials, &destination, Some("/kafka/")),
        r#"bootstrap.servers=a:1
security.protocol=SASL_SSL
sasl.mechanism=SCRAM-SHA-512
sasl.username=alice
sasl.password=a"b\c é😀=#
ssl.ca.location=/kafka/ca.crt
"#
    );
}

#[test]
fn settings_follow_the_chosen_listener() {
    let cluster = serving(&[
        ("open", "None", false, None),
        ("clear", "Scram", false, None),
        ("public", "Scram", true, Some("")),
    ]);
    for (name, expected) in [
        (None, Ok("clear:1 SASL_PLAINTEXT")),
        (Some("public"), Ok("public:1 SASL_SSL")),
        (Some("open"), Err("ListenerNotFound")),
    ] {
        let text = listener(&user(json!({ "listener": name })), &cluster).map(|listener| {
            let destination = Destination::new(&cluster, listener, "CA\n".into());
            settings::librdkafka("alice", &Credentials::Password("p".into()), &destination, None)
        });
        assert!(text.iter().all(|settings| !settings.contains("ssl.ca")));
        let values = |text: String| {
            Vec::from_iter(text.lines().take(2).map(|line| line.split_once('=').unwrap().1))
                .join(" ")
        };
        assert_eq!(
            text.map(values).map_err(|condition| condition.reason),
            expected.map(str::to_owned)
        );
    }
}

#[test]
fn a_password_that_some_client_could_not_read_is_rejected() {
    for bad in [&b""[..], b"line\n", b" space", b"nul\0", b"\xff", &[b'a'; 257]] {
        assert!(credentials::check_password(bad).is_err(), "{bad:?}");
    }
    assert_eq!(credentials::check_password("a b é".as_bytes()), Ok("a b é"));
}

#[test]
fn a_rotation_waits_for_no_user_that_will_not_be_served() {
    let (cluster, plain) = (crate::fixtures::cluster(json!({})), user(json!({})));
    let (mut leaving, mut stranger) = (plain.clone(), plain.clone());
    leaving.metadata.deletion_timestamp = crate::fixtures::parse(json!("2026-01-01T00:00:00Z"));
    stranger.spec.cluster_ref.namespace = stranger.metadata.namespace.replace("other".into());
    let awaited = [plain, leaving, stranger].map(|user| ca_delivery::is_awaited(&user, &cluster));
    assert_eq!(awaited, [true, false, false]);
}

fn observed() -> Observed {
    let served_listeners = ["a".to_owned(), "b".to_owned()].into();
    Observed {
        authority: authority(),
        secret: None,
        password_secret: None,
        served_listeners,
        now: on(0),
    }
}

fn plan_for(user: &StreamUser, observed: &Observed) -> Result<Plan, &'static str> {
    let cluster = serving(&[("a", "Scram", true, None), ("b", "MutualTls", true, None)]);
    let admitted = plan::admit(user, Ok(observed_cluster(cluster)));
    admitted
        .and_then(|admitted| plan::plan(&admitted, observed))
        .map_err(|condition| condition.reason)
}

#[test]
fn the_secret_is_written_once_and_the_coordinator_gets_the_same_request_each_time() {
    let (user, observed) = (user(json!({})), observed());
    let first = plan_for(&user, &observed).unwrap();
    assert!(first.secret.is_some());
    assert_eq!(first.report.status.principal.as_deref(), Some("User:alice"));
    let second = plan_for(&user, &Observed { secret: first.secret, ..observed }).unwrap();
    assert!(second.secret.is_none());
    assert_eq!((second.request, second.report.condition.reason), (first.request, "Ready"));
}

#[test]
fn a_user_is_applied_but_not_ready_until_the_brokers_serve_its_listener() {
    let observed = Observed { served_listeners: Default::default(), ..observed() };
    let plan = plan_for(&user(json!({})), &observed).unwrap();
    assert_eq!((plan.secret.is_some(), plan.report.condition.reason), (true, "AwaitingCluster"));
}

#[test]
fn nothing_is_planned_while_paused_without_the_given_password_or_by_clocks_that_disagree() {
    assert_eq!(plan_for(&paused(user(json!({}))), &observed()).err(), Some("Paused"));
    let reference = json!({ "name": "given", "key": "password" });
    let given =
        user(json!({ "authentication": { "type": "Scram", "passwordSecretRef": reference } }));
    assert_eq!(plan_for(&given, &observed()).err(), Some("InvalidPassword"));

    let secret = plan_for(&with_certificate(), &observed()).unwrap().secret;
    let skewed = Observed { secret, now: between(0, 9), ..observed() };
    assert_eq!(plan_for(&rotated(&with_certificate(), "x"), &skewed).err(), Some("ClockSkew"));
}
