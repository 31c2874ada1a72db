//! Runs SeaweedFS on loopback, as an S3 server that checks signatures.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::net::{TcpListener, UdpSocket};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use millrace_bucket::Condition;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::Client;
use crate::conformance::put;

/// The one bucket that exists.
pub(crate) const BUCKET_URL: &str = "s3://bucket";

pub(crate) struct SeaweedFs {
    pub(crate) http_endpoint: String,
    pub(crate) https_endpoint: String,
    pub(crate) ca_certificate: String,
    process: Child,
    port_claims: Vec<UdpSocket>,
    directory: TempDir,
}

/// The users are `admin`, who alone may create buckets, `writer` and `reader`.
pub(crate) fn keys_of(user: &str) -> Value {
    json!({ "AWS_ACCESS_KEY_ID": user, "AWS_SECRET_ACCESS_KEY": format!("secret-of-{user}\n") })
}

impl SeaweedFs {
    /// Returns `None` if SeaweedFS is not installed. In CI that is a failure.
    pub(crate) async fn start() -> Option<SeaweedFs> {
        let directory = tempfile::tempdir().unwrap();
        let write =
            |name, contents: String| fs::write(directory.path().join(name), contents).unwrap();
        let (ca_certificate, certificate, key) = issue_certificate();
        write("tls.crt", certificate);
        write("tls.key", key);
        write("s3.json", identities().to_string());

        let log = File::create(directory.path().join("log")).unwrap();
        let mut command = Command::new("weed");
        command.current_dir(&directory).stdout(log.try_clone().unwrap()).stderr(log);
        command.args(["-logtostderr", "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]);
        command.args([
            "-master.peers=none",
            "-master.telemetry=false",
            "-volume.minFreeSpace=100MiB",
        ]);
        command.args(["-s3", "-s3.config=s3.json", "-s3.port.iceberg=0"]);
        command.args(["-s3.cert.file=tls.crt", "-s3.key.file=tls.key"]);
        let mut port_claims = Vec::new();
        let mut listen = |flag: String| {
            let (port, claim) = reserve_port();
            port_claims.push(claim);
            command.arg(format!("-{flag}={port}"));
            port
        };
        let http_endpoint = format!("http://127.0.0.1:{}", listen("s3.port".into()));
        let https_endpoint = format!("https://127.0.0.1:{}", listen("s3.port.https".into()));
        listen("s3.port.grpc".into());
        for server in ["master", "volume", "filer"] {
            listen(format!("{server}.port"));
            listen(format!("{server}.port.grpc"));
        }

        let process = match command.spawn() {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                report_missing();
                return None;
            }
            spawned => spawned.unwrap(),
        };
        let server = SeaweedFs {
            http_endpoint,
            https_endpoint,
            ca_certificate,
            process,
            port_claims,
            directory,
        };
        server.create_bucket().await;
        Some(server)
    }

    /// SeaweedFS creates the bucket of an administrator's first write.
    async fn create_bucket(&self) {
        let admin = Client::new(BUCKET_URL, &self.http_endpoint, &keys_of("admin"));
        let deadline = Instant::now() + Duration::from_secs(120);
        while let Err(error) = put(&*admin.bucket, "probe", "text", Condition::None).await {
            let log = fs::read_to_string(self.directory.path().join("log")).unwrap();
            assert!(Instant::now() < deadline, "SeaweedFS did not start: {error}\n{log}");
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }
}

impl Drop for SeaweedFs {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
        // SeaweedFS always makes Unix sockets in /tmp, and names them after its ports.
        for claim in &self.port_claims {
            let port = claim.local_addr().unwrap().port();
            for server in ["master-grpc", "volume-grpc", "filer", "filer-grpc", "s3", "s3-grpc"] {
                _ = fs::remove_file(format!("/tmp/seaweedfs-{server}-{port}.sock"));
            }
        }
    }
}

fn identities() -> Value {
    let identity = |user: &str, actions: &[&str]| {
        let keys = json!({ "accessKey": user, "secretKey": format!("secret-of-{user}") });
        json!({ "name": user, "credentials": [keys], "actions": actions })
    };
    let users = [
        identity("admin", &["Admin"]),
        identity("writer", &["Read", "List", "Write"]),
        identity("reader", &["Read", "List"]),
    ];
    json!({ "identities": users })
}

/// Returns a new authority's certificate, and a certificate and key for 127.0.0.1.
fn issue_certificate() -> (String, String, String) {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, "private authority");
    let issuer = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    let (server, key) =
        (CertificateParams::new(["127.0.0.1".into()]), KeyPair::generate().unwrap());
    let certificate = server.unwrap().signed_by(&key, &issuer).unwrap();
    (issuer.pem(), certificate.pem(), key.serialize_pem())
}

/// The port lies below the ephemeral range, so no outgoing connection takes it. As in the Python
/// harness, a UDP socket on the same number keeps other tests off it.
fn reserve_port() -> (u16, UdpSocket) {
    let claim = |port| {
        let claim = UdpSocket::bind(("127.0.0.1", port)).ok()?;
        TcpListener::bind(("127.0.0.1", port)).ok()?;
        Some((port, claim))
    };
    (20_000..30_000).find_map(claim).unwrap()
}

fn report_missing() {
    assert!(std::env::var("CI").as_deref() != Ok("true"), "it needs weed, which is SeaweedFS");
    let line = "left out 1 of its tests: it needs weed";
    // Unlike `eprintln!`, this is not captured with the test's output.
    std::io::stderr().write_all(format!("{line}\n").as_bytes()).unwrap();
    if let Some(path) = std::env::var_os("MILLRACE_LEFT_OUT") {
        writeln!(File::options().create(true).append(true).open(path).unwrap(), "{line}").unwrap();
    }
}
