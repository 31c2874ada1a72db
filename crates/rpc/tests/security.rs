//! Mutual TLS, roles and the reloading of certificates.

use std::fs;

use millrace_rpc::{
    PeerRole, Security, TrafficClass, authorize, describe_status, dial, is_connection_refused,
};
use tonic::{Code, Request, Status};

use crate::rig::{Authority, Server, responding_with, send_request};

async fn send_as(security: &Security, server: &Server) -> Result<u64, Status> {
    send_request(&dial(server.address, PeerRole::Coordinator, TrafficClass::Main, security)).await
}

#[tokio::test]
async fn a_caller_needs_the_role() {
    let ca = Authority::new("ours");
    let server = Server::start(ca.security(PeerRole::Coordinator), responding_with(1));
    assert_eq!(send_as(&ca.security(PeerRole::Broker), &server).await.unwrap(), 1);
    for class in [TrafficClass::Main, TrafficClass::HealthCheck] {
        let channel =
            dial(server.address, PeerRole::Coordinator, class, &ca.security(PeerRole::Operator));
        assert_eq!(send_request(&channel).await.unwrap_err().code(), Code::PermissionDenied);
    }
    assert!(authorize(&Request::new(()), &[PeerRole::Broker]).is_err());
}

#[tokio::test]
async fn a_server_needs_the_role() {
    let ca = Authority::new("ours");
    let server = Server::start(ca.security(PeerRole::Broker), responding_with(1));
    let status = send_as(&ca.security(PeerRole::Broker), &server).await.unwrap_err();
    assert!(
        describe_status(&status).contains("not valid for name \"coordinator.millrace\""),
        "{status:?}"
    );
    assert!(!is_connection_refused(&status));
}

#[tokio::test]
async fn both_ends_reject_another_certificate_authority() {
    let (ours, theirs) = (Authority::new("ours"), Authority::new("theirs"));
    let trusting_both = |role: PeerRole| {
        let (certificate, key) = theirs.issue(role.dns_name());
        Security::from_pem(ours.pem() + &theirs.pem(), certificate, key).unwrap()
    };
    let server = Server::start(ours.security(PeerRole::Coordinator), responding_with(1));
    assert!(send_as(&trusting_both(PeerRole::Broker), &server).await.is_err());
    assert!(send_as(&Security::insecure(), &server).await.is_err());
    assert!(send_as(&ours.security(PeerRole::Broker), &server).await.is_ok());

    let stranger = Server::start(trusting_both(PeerRole::Coordinator), responding_with(1));
    let status = send_as(&ours.security(PeerRole::Broker), &stranger).await.unwrap_err();
    assert!(describe_status(&status).contains("UnknownIssuer"), "{status:?}");
    let plain = Server::start(Security::insecure(), responding_with(1));
    assert!(send_as(&ours.security(PeerRole::Broker), &plain).await.is_err());
}

#[tokio::test]
async fn certificates_reload_and_the_last_good_ones_serve_meanwhile() {
    let (old, new) = (Authority::new("old"), Authority::new("new"));
    let directory = tempfile::tempdir().unwrap();
    old.write(PeerRole::Coordinator, directory.path());
    let server = Server::start(Security::from_dir(&directory).unwrap(), responding_with(1));
    let established = dial(
        server.address,
        PeerRole::Coordinator,
        TrafficClass::Main,
        &old.security(PeerRole::Broker),
    );
    send_request(&established).await.unwrap();

    fs::write(directory.path().join("ca.crt"), new.pem()).unwrap();
    send_as(&old.security(PeerRole::Broker), &server).await.unwrap();
    fs::remove_file(directory.path().join("tls.key")).unwrap();
    send_as(&old.security(PeerRole::Broker), &server).await.unwrap();

    new.write(PeerRole::Coordinator, directory.path());
    send_as(&new.security(PeerRole::Broker), &server).await.unwrap();
    send_as(&old.security(PeerRole::Broker), &server).await.unwrap_err();
    send_request(&established).await.unwrap();
}

#[test]
fn unusable_files_are_named_at_the_start() {
    let ca = Authority::new("ours");
    let (certificate, key) = ca.issue(PeerRole::Broker.dns_name());
    let mut params =
        rcgen::CertificateParams::new([PeerRole::Broker.dns_name().to_owned()]).unwrap();
    params.not_after = rcgen::date_time_ymd(2001, 1, 1);
    let expired = ca.sign(&params);
    let nameless = ca.issue("example.test");
    let ours = ca.pem();
    let theirs = Authority::new("theirs").pem();
    let junk = "junk".to_owned();
    for (ca, certificate, key, expected) in [
        (&junk, &certificate, &key, "ca.crt is unusable: it holds no certificate"),
        (&ours, &junk, &key, "tls.crt is unusable: it holds no certificate"),
        (&ours, &certificate, &junk, "tls.key is unusable: it holds no private key"),
        (&ours, &certificate, &expired.1, "it is not the key of tls.crt"),
        (&theirs, &certificate, &key, "it is not signed by ca.crt"),
        (&ours, &expired.0, &expired.1, "expired"),
        (&ours, &nameless.0, &nameless.1, "none of broker.millrace"),
    ] {
        let message = Security::from_pem(ca, certificate, key).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
    let message = Security::from_dir(tempfile::tempdir().unwrap()).unwrap_err().to_string();
    assert!(message.contains("ca.crt"), "{message}");
    let broker = ca.security(PeerRole::Broker);
    assert!(broker.has_role(PeerRole::Broker) && !broker.has_role(PeerRole::Operator));
}

#[tokio::test]
async fn a_byte_order_mark_hides_no_certificate_and_no_key() {
    let (ours, other) = (Authority::new("ours"), Authority::new("other"));
    let (certificate, key) = ours.issue(PeerRole::Broker.dns_name());
    let [bundle, certificate, key] = [ours.pem() + &other.pem(), certificate, key]
        .map(|pem| format!("\u{feff}{}", pem.replace('\n', "\r\n")));
    let server = Server::start(ours.security(PeerRole::Coordinator), responding_with(1));
    let security = Security::from_pem(bundle, certificate, key).unwrap();
    assert_eq!(send_as(&security, &server).await.unwrap(), 1);
}
