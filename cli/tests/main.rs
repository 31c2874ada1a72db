//! Runs the binary as a user would, and checks its exit codes and its messages.

#![allow(clippy::unwrap_used, reason = "helpers of tests")]

use std::fs;
use std::io::{BufRead, BufReader};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use millrace_disk::FileDisk;
use millrace_journal::Journal;
use millrace_metadata::ClusterState;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

/// This only ends a test that would otherwise hang.
const TIMEOUT: Duration = Duration::from_secs(120);

/// The temporary working directory in which a test runs its commands.
struct WorkDir(TempDir);

impl WorkDir {
    fn new() -> WorkDir {
        WorkDir(tempfile::tempdir().unwrap())
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.0.path().join(name), text).unwrap();
    }

    fn start(&self, arguments: &str) -> Process {
        let log = tempfile::NamedTempFile::new().unwrap();
        let child = Command::new(env!("CARGO_BIN_EXE_millrace"))
            .args(arguments.split_whitespace())
            .current_dir(&self.0)
            .env_remove("MILLRACE_LOG")
            .stdout(Stdio::piped())
            .stderr(log.reopen().unwrap())
            .spawn();
        Process { child: child.unwrap(), log }
    }

    fn expect_failure(&self, arguments: &str, expected: &str) {
        let (code, log) = self.start(arguments).wait();
        assert_eq!((code, log.lines().count()), (Some(1), 1), "{arguments}: {log}");
        assert!(log.contains(expected), "{arguments}: {log}");
    }

    fn state(&self) -> ClusterState {
        let store = self.0.path().join(".millrace/coordinator/store");
        Journal::open(Arc::new(FileDisk::new(4)), &store).unwrap().1
    }
}

struct Process {
    child: Child,
    log: tempfile::NamedTempFile,
}

impl Process {
    fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    /// Waits for the `ready` line, and returns the bootstrap addresses in it.
    fn ready(&mut self) -> Vec<String> {
        let mut lines = BufReader::new(self.child.stdout.take().unwrap()).lines();
        let (sender, first) = mpsc::channel();
        std::thread::spawn(move || sender.send(lines.next()));
        let line = first.recv_timeout(TIMEOUT).ok().flatten();
        let line = line.unwrap_or_else(|| panic!("never ready:\n{}", self.log())).unwrap();
        line.strip_prefix("ready ").unwrap().split(',').map(String::from).collect()
    }

    fn wait(mut self) -> (Option<i32>, String) {
        let deadline = Instant::now() + TIMEOUT;
        while self.child.try_wait().unwrap().is_none() {
            assert!(Instant::now() < deadline, "still running:\n{}", self.log());
            std::thread::sleep(Duration::from_millis(10));
        }
        (self.child.wait().unwrap().code(), self.log())
    }

    /// Sends `signal`, checks that the process exits with 0, and returns its log.
    fn stop(self, signal: Signal) -> String {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
        let (code, log) = self.wait();
        assert_eq!(code, Some(0), "{log}");
        log
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

fn resource(kind: &str, name: &str, spec: &str) -> String {
    format!(
        "---\n{{apiVersion: millrace.dev/v1, kind: {kind}, metadata: {{name: {name}}}, spec: {{{spec}}}}}\n"
    )
}

fn cluster(spec: &str) -> String {
    resource("StreamCluster", "events", spec)
}

fn topic(name: &str, spec: &str) -> String {
    resource("StreamTopic", name, &format!("clusterRef: {{name: events}}, {spec}"))
}

#[test]
fn dev_applies_manifests_and_keeps_its_data() {
    let directory = WorkDir::new();
    let events = cluster(
        "replicas: 2, config: {num.partitions: 5, num.io.threads: 8}, \
         listeners: [{name: a, port: 1, authentication: {type: Scram}}], \
         allowedNamespaces: [{name: a, prefixes: [a]}], \
         objectStorage: {url: 's3://a', endpoint: 'http://127.0.0.1:1', credentialsSecretRef: {name: a}}",
    ) + &resource("StreamUser", "alice", "clusterRef: {name: events}");
    let events = events
        + &resource("StreamConnect", "pipes", "clusterRef: {name: events}")
        + &resource("StreamConnector", "tap", "connectRef: {name: pipes}, class: Tap");
    directory.write("a.yaml", &(events + &topic("orders", "config: {retention.ms: 1000}")));
    let mut dev = directory.start("dev --port 0 -f a.yaml --set num.partitions=4");
    let addresses = dev.ready();
    assert_eq!(addresses.len(), 2);
    for address in addresses {
        TcpStream::connect(address).unwrap();
    }
    directory.expect_failure("dev --port 0", "another process");
    let log = dev.stop(Signal::TERM);
    assert!(log.contains("\"num.io.threads\" has no effect") && !log.contains('\x1b'), "{log}");
    for ignored in ["listeners", "allowedNamespaces", "StreamUsers", "objectStorage"] {
        assert!(log.contains(&format!("dev ignores {ignored}")), "{log}");
    }
    for ignored in [r#"StreamConnect "pipes""#, r#"StreamConnector "tap""#] {
        assert!(log.contains(&format!("{ignored}: dev ignores it")), "{log}");
    }
    let before = directory.state().topic_by_name("orders").unwrap().clone();
    assert_eq!((before.partitions.len(), &*before.config["retention.ms"]), (4, "1000"));
    assert!(before.owner.is_some() && directory.state().spec().object_storage.is_none());

    directory.expect_failure("dev --port 0 --brokers 1", "pass --brokers 2");
    directory.write("b.yaml", &topic("orders", "partitions: 3"));
    directory.expect_failure("dev --port 0 -f b.yaml", "fewer than the 4");

    let mut dev = directory.start("dev --port 0");
    assert_eq!(dev.ready().len(), 3);
    dev.stop(Signal::INT);
    let after = directory.state().topic_by_name("orders").unwrap().clone();
    assert_eq!((after.id, &after.owner), (before.id, &None));
}

#[test]
fn bad_manifests_and_settings_fail_before_anything_starts() {
    let directory = WorkDir::new();
    let stray = resource("StreamTopic", "t", "clusterRef: {name: other}");
    for (text, expected) in [
        ("a: [".to_owned(), "is not YAML"),
        (cluster("config: {log.retention.hour: 1}"), r#"is "log.retention.hours""#),
        (cluster("") + &resource("StreamCluster", "second", ""), "dev runs one cluster"),
        (cluster("") + &stray, r#"clusterRef names "other""#),
        (
            topic("t", "config: {retention.ms: soon}"),
            r#": StreamTopic "t": spec.config: "retention.ms""#,
        ),
        (topic("t", "replicationFactor: 4"), "above the broker count, 3"),
        (topic("t", "topicName: .."), "a topic's name cannot be"),
        (topic("t", "") + &topic("u", "topicName: t"), "also declares"),
    ] {
        directory.write("m.yaml", &text);
        directory.expect_failure("dev --port 0 -f m.yaml", expected);
    }
    directory.expect_failure("dev --port 0 -f absent.yaml", "absent.yaml");
    directory.expect_failure("dev --port 0 --set num.partition=1", r#"is "num.partitions""#);
    let coordinator = "coordinator --listen 127.0.0.1:0 --data-dir .millrace --brokers 1";
    directory.expect_failure(&format!("{coordinator} --set num.partitions=0"), "from 1 to");
    directory.expect_failure(&format!("{coordinator} --tls-dir absent"), "absent/ca.crt");
    assert!(!directory.0.path().join(".millrace").exists());
}

#[test]
fn a_port_in_use_is_reported_in_one_line() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap();
    let directory = WorkDir::new();
    for arguments in [
        format!("dev --brokers 1 --port {}", address.port()),
        format!("coordinator --listen {address} --data-dir c --brokers 1"),
    ] {
        directory.expect_failure(&arguments, &format!("{address}: the port is already in use"));
    }
}

/// Each case also names a data directory that cannot be created, so a broken check would start
/// nothing.
#[test]
fn a_usage_error_exits_with_2() {
    let directory = WorkDir::new();
    directory.write("file", "");
    let broker = "broker --id 0 --data-dir file/d --coordinator 127.0.0.1:1";
    let coordinator = "coordinator --data-dir file/d --brokers 1";
    let loopback = "127.0.0.1:0";
    let not_loopback = "192.0.2.1:1";
    for (arguments, expected) in [
        ("dev --data-dir file/d --brokers 0".to_owned(), "--brokers"),
        ("dev --data-dir file/d --port 65535".to_owned(), "beyond port 65535"),
        ("dev --data-dir file/d --set x".to_owned(), "KEY=VALUE"),
        ("dev --data-dir file/d --log-level loud".to_owned(), "expected error, warn"),
        (format!("{broker} --listen 0.0.0.0:0 --peer-listen {loopback}"), "--advertise"),
        (format!("{broker} --listen {loopback} --peer-listen 0.0.0.0:0"), "must name one IP"),
        (format!("{broker} --listen {loopback} --peer-listen {not_loopback}"), "--tls-dir"),
        (
            format!(
                "{broker} --listen {loopback} --peer-listen {loopback} --coordinator {not_loopback}"
            ),
            "--coordinator is not on loopback",
        ),
        (format!("{coordinator} --listen {not_loopback}"), "--listen is not on loopback"),
        (
            format!("{coordinator} --listen {loopback} --insecure --tls-dir d"),
            "cannot be used with",
        ),
        (
            format!("{coordinator} --listen {loopback} --kubernetes-cluster c"),
            "cannot be used with",
        ),
        (format!("{coordinator} --listen {loopback} --peer 127.0.0.1:1"), "cannot be used with"),
        (format!("coordinator --listen {loopback} --data-dir file/d"), "--brokers"),
        (format!("coordinator --listen {loopback}"), "--data-dir"),
    ] {
        let (code, log) = directory.start(&arguments).wait();
        assert!(code == Some(2) && log.contains(expected), "{arguments}: {code:?} {log}");
    }
}

/// As above, the data directory cannot be created.
#[test]
fn bad_object_storage_flags_exit_with_2_and_never_echo_the_url() {
    let directory = WorkDir::new();
    directory.write("file", "");
    std::os::unix::fs::symlink("file", directory.0.path().join("link")).unwrap();
    let root = format!("file://{}", directory.0.path().display());
    let bucket = format!("--object-storage {root}/bucket");
    let coordinator = "coordinator --listen 127.0.0.1:0 --brokers 1";
    for (flags, expected) in [
        ("--object-storage s3://key:hunter2@bucket".to_owned(), "Credentials"),
        ("--object-storage hunter2".to_owned(), "s3://BUCKET/PREFIX"),
        ("--object-storage file://hunter2".to_owned(), "absolute path"),
        (format!("--object-storage {root}/file/d"), "inside --data-dir"),
        (format!("--object-storage {root}/link/d/bucket/"), "inside --data-dir"),
        (format!("{bucket} --backup-interval 0s"), "from 1s to 1h"),
        (format!("{bucket} --backup-interval 2h"), "from 1s to 1h"),
        (format!("{bucket} --restore yes"), "take-over, read-only"),
        ("--restore take-over".to_owned(), "--object-storage"),
        ("--backup-interval 1s".to_owned(), "--object-storage"),
        ("--ambient-credentials".to_owned(), "--object-storage"),
    ] {
        for command in ["dev --port 0", coordinator] {
            let arguments = format!("{command} --data-dir absent/../file/d {flags}");
            let (code, log) = directory.start(&arguments).wait();
            assert!(code == Some(2) && log.contains(expected), "{arguments}: {code:?} {log}");
            assert!(!log.contains("hunter2"), "{arguments}: {log}");
        }
    }
}

#[test]
fn validate_reports_every_error_with_its_location() {
    let directory = WorkDir::new();
    directory.write("a.yaml", &(cluster("config: {num.io.threads: 8}") + &topic("t", "")));
    let (code, log) = directory.start("validate -f .").wait();
    assert!(code == Some(0) && log.starts_with("warning: \"./a.yaml\", line"), "{log}");

    directory.write("b.yaml", &(topic("u", "partitons: 1") + &topic("v", "replicationFactor: 4")));
    directory.write("c.yml", "a: \x1b");
    let (code, log) = directory.start("validate -f .").wait();
    let errors = Vec::from_iter(log.lines().filter(|line| line.starts_with("error: ")));
    let causes = ["did you mean partitions?", "is not YAML", "4 is above", "3 to fix"];
    assert_eq!((code, errors.len()), (Some(1), causes.len()), "{log}");
    assert!(errors.iter().zip(causes).all(|(line, cause)| line.contains(cause)), "{log}");
}
