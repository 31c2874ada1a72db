//! The binary, as its user meets it.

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

/// Only ends a test that would otherwise hang.
const PATIENCE: Duration = Duration::from_secs(120);

/// The working folder of the commands.
struct Folder(TempDir);

impl Folder {
    fn new() -> Folder {
        Folder(tempfile::tempdir().unwrap())
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.0.path().join(name), text).unwrap();
    }

    fn start(&self, words: &str) -> Running {
        let log = tempfile::NamedTempFile::new().unwrap();
        let child = Command::new(env!("CARGO_BIN_EXE_millrace"))
            .args(words.split_whitespace())
            .current_dir(&self.0)
            .env_remove("MILLRACE_LOG")
            .stdout(Stdio::piped())
            .stderr(log.reopen().unwrap())
            .spawn();
        Running { child: child.unwrap(), log }
    }

    fn expect_failure(&self, words: &str, expected: &str) {
        let (code, log) = self.start(words).wait();
        assert_eq!((code, log.lines().count()), (Some(1), 1), "{words}: {log}");
        assert!(log.contains(expected), "{words}: {log}");
    }

    fn state(&self) -> ClusterState {
        let store = self.0.path().join(".millrace/coordinator/store");
        Journal::open(Arc::new(FileDisk::new(4)), &store).unwrap().1
    }
}

struct Running {
    child: Child,
    log: tempfile::NamedTempFile,
}

impl Running {
    fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    /// The bootstrap addresses.
    fn ready(&mut self) -> Vec<String> {
        let mut lines = BufReader::new(self.child.stdout.take().unwrap()).lines();
        let (sender, first) = mpsc::channel();
        std::thread::spawn(move || sender.send(lines.next()));
        let line = first.recv_timeout(PATIENCE).ok().flatten();
        let line = line.unwrap_or_else(|| panic!("never ready:\n{}", self.log())).unwrap();
        line.strip_prefix("ready ").unwrap().split(',').map(String::from).collect()
    }

    fn wait(mut self) -> (Option<i32>, String) {
        let deadline = Instant::now() + PATIENCE;
        while self.child.try_wait().unwrap().is_none() {
            assert!(Instant::now() < deadline, "still running:\n{}", self.log());
            std::thread::sleep(Duration::from_millis(10));
        }
        (self.child.wait().unwrap().code(), self.log())
    }

    /// Returns the log.
    fn stop(self, signal: Signal) -> String {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
        let (code, log) = self.wait();
        assert_eq!(code, Some(0), "{log}");
        log
    }
}

impl Drop for Running {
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
    let folder = Folder::new();
    let events = cluster(
        "replicas: 2, config: {num.partitions: 5, num.io.threads: 8}, \
         listeners: [{name: a, port: 1, authentication: {type: Scram}}], \
         allowedNamespaces: [{name: a, prefixes: [a]}]",
    ) + &resource("StreamUser", "alice", "clusterRef: {name: events}");
    let events = events
        + &resource("StreamConnect", "pipes", "clusterRef: {name: events}")
        + &resource("StreamConnector", "tap", "connectRef: {name: pipes}, class: Tap");
    folder.write("a.yaml", &(events + &topic("orders", "config: {retention.ms: 1000}")));
    let mut dev = folder.start("dev --port 0 -f a.yaml --set num.partitions=4");
    let addresses = dev.ready();
    assert_eq!(addresses.len(), 2);
    for address in addresses {
        TcpStream::connect(address).unwrap();
    }
    folder.expect_failure("dev --port 0", "another process");
    let log = dev.stop(Signal::TERM);
    assert!(log.contains("\"num.io.threads\" has no effect") && !log.contains('\x1b'), "{log}");
    for ignored in ["listeners", "allowedNamespaces", "StreamUsers"] {
        assert!(log.contains(&format!("dev ignores {ignored}")), "{log}");
    }
    for ignored in [r#"StreamConnect "pipes""#, r#"StreamConnector "tap""#] {
        assert!(log.contains(&format!("{ignored}: dev ignores it")), "{log}");
    }
    let before = folder.state().topic_by_name("orders").unwrap().clone();
    assert_eq!((before.partitions.len(), &*before.config["retention.ms"]), (4, "1000"));
    assert!(before.owner.is_some());

    folder.expect_failure("dev --port 0 --brokers 1", "pass --brokers 2");
    folder.write("b.yaml", &topic("orders", "partitions: 3"));
    folder.expect_failure("dev --port 0 -f b.yaml", "fewer than the 4");

    let mut dev = folder.start("dev --port 0");
    assert_eq!(dev.ready().len(), 3);
    dev.stop(Signal::INT);
    let after = folder.state().topic_by_name("orders").unwrap().clone();
    assert_eq!((after.id, &after.owner), (before.id, &None));
}

#[test]
fn bad_manifests_and_settings_fail_before_anything_starts() {
    let folder = Folder::new();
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
        folder.write("m.yaml", &text);
        folder.expect_failure("dev --port 0 -f m.yaml", expected);
    }
    folder.expect_failure("dev --port 0 -f absent.yaml", "absent.yaml");
    folder.expect_failure("dev --port 0 --set num.partition=1", r#"is "num.partitions""#);
    let coordinator = "coordinator --listen 127.0.0.1:0 --data-dir .millrace --brokers 1";
    folder.expect_failure(&format!("{coordinator} --set num.partitions=0"), "from 1 to");
    folder.expect_failure(&format!("{coordinator} --tls-dir absent"), "absent/ca.crt");
    assert!(!folder.0.path().join(".millrace").exists());
}

#[test]
fn a_port_in_use() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, folder) = (taken.local_addr().unwrap(), Folder::new());
    for words in [
        format!("dev --brokers 1 --port {}", address.port()),
        format!("coordinator --listen {address} --data-dir c --brokers 1"),
    ] {
        folder.expect_failure(&words, &format!("{address}: the port is already in use"));
    }
}

/// Each also names a data folder that cannot be made, so a guard that broke would start nothing.
#[test]
fn wrong_usage() {
    let folder = Folder::new();
    folder.write("file", "");
    let broker = "broker --id 0 --data-dir file/d --coordinator 127.0.0.1:1";
    let coordinator = "coordinator --data-dir file/d --brokers 1";
    let (here, elsewhere) = ("127.0.0.1:0", "192.0.2.1:1");
    for (words, expected) in [
        ("dev --data-dir file/d --brokers 0".to_owned(), "--brokers"),
        ("dev --data-dir file/d --port 65535".to_owned(), "beyond port 65535"),
        ("dev --data-dir file/d --set x".to_owned(), "KEY=VALUE"),
        ("dev --data-dir file/d --log-level loud".to_owned(), "expected error, warn"),
        (format!("{broker} --listen 0.0.0.0:0 --peer-listen {here}"), "--advertise"),
        (format!("{broker} --listen {here} --peer-listen 0.0.0.0:0"), "must name one IP"),
        (format!("{broker} --listen {here} --peer-listen {elsewhere}"), "--tls-dir"),
        (
            format!("{broker} --listen {here} --peer-listen {here} --coordinator {elsewhere}"),
            "--coordinator is not on loopback",
        ),
        (format!("{coordinator} --listen {elsewhere}"), "--listen is not on loopback"),
        (format!("{coordinator} --listen {here} --insecure --tls-dir d"), "cannot be used with"),
        (format!("{coordinator} --listen {here} --kubernetes-cluster c"), "cannot be used with"),
        (format!("{coordinator} --listen {here} --peer 127.0.0.1:1"), "cannot be used with"),
        (format!("coordinator --listen {here} --data-dir file/d"), "--brokers"),
        (format!("coordinator --listen {here}"), "--data-dir"),
    ] {
        let (code, log) = folder.start(&words).wait();
        assert!(code == Some(2) && log.contains(expected), "{words}: {code:?} {log}");
    }
}

#[test]
fn validate_reports_every_fault_with_its_place() {
    let folder = Folder::new();
    folder.write("a.yaml", &(cluster("config: {num.io.threads: 8}") + &topic("t", "")));
    let (code, log) = folder.start("validate -f .").wait();
    assert!(code == Some(0) && log.starts_with("warning: \"./a.yaml\", line"), "{log}");

    folder.write("b.yaml", &(topic("u", "partitons: 1") + &topic("v", "replicationFactor: 4")));
    folder.write("c.yml", "a: \x1b");
    let (code, log) = folder.start("validate -f .").wait();
    let errors = Vec::from_iter(log.lines().filter(|it| it.starts_with("error: ")));
    let causes = ["did you mean partitions?", "is not YAML", "4 is above", "3 to mend"];
    assert_eq!((code, errors.len()), (Some(1), causes.len()), "{log}");
    assert!(errors.iter().zip(causes).all(|(line, cause)| line.contains(cause)), "{log}");
}
