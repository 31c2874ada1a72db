"""The life of the Connect example, on a secured cluster of one broker. The tests run in order."""

import json
import os
import re
import time

import pytest
import yaml

from harness import paths
from harness.kubectl import Kubectl
from harness.kubernetes import EXAMPLES, OUR_KINDS
from harness.manifests import manifest
from harness.reader import read_all
from harness.shared_cluster import SHARED, Namespace, logs
from harness.waiting import eventually
from harness.writer import Writer

PIPES, WORKERS = "streamconnect/pipes", "millrace.dev/connect=pipes"
COPY, PRINT, SAVE = (f"streamconnector/{it}" for it in ("copy", "print", "save"))
OPEN = "shared-bootstrap:9094"
FILES = "org.apache.kafka.connect.file.FileStream{}Connector"
BYTES = "org.apache.kafka.connect.converters.ByteArrayConverter"
# The first is a setting that works, and the others are made to show in errors.
SECRET = {"servers": OPEN, "file": "/nowhere/first & <$ecret>", "size": "second-secret"}


class Pipeline(Namespace):
    def connector(self, name: str, kind: str, config: dict, secret: dict | None = None, **spec):
        """`secret` names the key of the Secret for each setting."""
        sources = {setting: {"name": "vault", "key": it} for setting, it in (secret or {}).items()}
        spec |= {"connectRef": {"name": "pipes"}, "class": kind, "config": config}
        self.kubectl.apply(manifest("StreamConnector", name, spec | {"secretConfig": sources}))

    def status_of(self, resource: str) -> dict:
        return self.kubectl.get(resource)["status"]

    def workers(self) -> set[str]:
        return {it["metadata"]["name"] for it in self.kubectl.items("pods", WORKERS)}

    def worker_logs(self) -> str:
        return self.kubectl("logs", f"--selector={WORKERS}", "--tail=-1")

    def send(self, label: str) -> set[str]:
        lines = {f"line-{label}-{n}" for n in range(20)}
        with self.in_pod(Writer, OPEN, "in") as writer:
            for n, line in enumerate(lines):
                writer.write(line.encode(), n % 2)
        return lines

    def await_printed(self, lines: set[str]) -> None:
        """The sink writes to its worker's standard output."""

        def printed() -> bool:
            assert lines <= set(re.findall(r"^line-\S+", self.worker_logs(), re.MULTILINE))
            return True

        eventually("the sink to print each line", printed, 180)

    def stored(self) -> dict[str, str]:
        """What Connect's config topic holds: all values of each key, or none once it is deleted."""
        found = {}
        with self.in_pod(read_all, OPEN, "pipes-connect-configs") as history:
            for _, key, value in history.get(0):
                found[key.decode()] = found.get(key.decode(), "") + value.decode() if value else ""
        return found


@pytest.fixture(scope="module")
def pipes(operator, client_image, tmp_path_factory):
    kubectl = Kubectl(operator.kubeconfig, "millrace-connect")
    space = Pipeline(kubectl, tmp_path_factory.mktemp("connect"))
    connect, user = yaml.safe_load_all((EXAMPLES / "connect" / "workers.yaml").read_text())
    small = {"resources": {"requests": {"cpu": "10m"}}}
    connect["spec"] |= small | {
        "secrets": [{"name": "vault"}],
        "jvmOptions": ["-Xmx256m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"],
        "config": {
            "plugin.discovery": "service_load",
            "value.converter": "org.apache.kafka.connect.storage.StringConverter",
            "offset.storage.partitions": 1,
            "offset.flush.interval.ms": 500,
            "heartbeat.interval.ms": 500,
            "session.timeout.ms": 6000,
            "consumer.heartbeat.interval.ms": 500,
            "consumer.session.timeout.ms": 6000,
            "scheduled.rebalance.max.delay.ms": 500,
        },
        "podTemplate": {"spec": {"terminationGracePeriodSeconds": 2}},
    }
    if image := os.environ.get("MILLRACE_E2E_CONNECT_IMAGE"):
        connect["spec"]["image"] = image
    cluster = yaml.safe_load((EXAMPLES / "secured" / "cluster.yaml").read_text())
    cluster["spec"] = small | {
        "replicas": 1,
        "coordinator": {"replicas": 1},
        "config": {"group.initial.rebalance.delay.ms": 0},
        "listeners": [cluster["spec"]["listeners"][0], {"name": "open", "port": 9094}],
        "superUsers": ["ANONYMOUS"],
    }
    kubectl.create_namespace()
    try:
        kubectl("wait", "--for=condition=Established", "crd/streamconnectors.millrace.dev")
        kubectl("apply", "-f", EXAMPLES / "connect" / "connector.yaml")
        space.await_reason("streamconnector/license", "ConnectNotFound")
        kubectl.put_secret("vault", SECRET)
        kubectl.apply({"apiVersion": "v1", "kind": "List", "items": [cluster, user, connect]})
        space.declare("Topic", "in", clusterRef={"name": "shared"}, partitions=2)
        space.start_client(client_image)
        kubectl.await_ready(SHARED, "streamtopic/in", PIPES)
        yield space
    finally:
        kubectl("delete", "streamconnects,streamclusters", "--all", "--cascade=foreground")
        kubectl.delete_pods()
        # This hangs if a connector's finalizer outlives its workers.
        kubectl.delete_namespace()


def check_secrets_are_hidden(pipes: Pipeline, operator: Kubectl) -> None:
    """No value of a Secret may show in a resource, an Event, a log or Connect's config topic."""
    text = pipes.public_text() + pipes.worker_logs() + logs(operator)
    text += "".join(pipes.stored().values())
    assert pipes.kubectl.secret("pipes")["password"] in pipes.secrets
    for value in {*SECRET.values(), *pipes.secrets}:
        assert text.count(value) + text.count(json.dumps(value)[1:-1]) == 0


def test_records_pass_from_a_source_through_a_topic_to_a_sink(pipes):
    source = {
        "source.cluster.alias": "pipes-copy",
        "target.cluster.alias": "here",
        "target.cluster.bootstrap.servers": "shared-bootstrap.millrace-connect:9094",
        "topics": "in",
        "replication.factor": 1,
        "emit.offset-syncs.enabled": False,
        "sync.topic.acls.enabled": False,
        "key.converter": BYTES,
        "value.converter": BYTES,
    }
    secret = {"source.cluster.bootstrap.servers": "servers"}
    pipes.connector("copy", "org.apache.kafka.connect.mirror.MirrorSourceConnector", source, secret)
    pipes.kubectl.await_ready(COPY, "streamconnector/license")
    pipes.connector("print", FILES.format("Sink"), {"topics": "pipes-copy.in"}, tasksMax=2)
    # Its task fails meanwhile, for the next test.
    pipes.connector("save", FILES.format("Sink"), {"topics": "pipes-license"}, {"file": "file"})
    pipes.await_printed(pipes.send("first"))
    pipes.kubectl.await_ready(PRINT)
    tasks = pipes.status_of(PRINT)["tasks"]
    assert [(it["state"], it["worker"] in pipes.workers()) for it in tasks] == [
        ("Running", True)
    ] * 2
    with pipes.in_pod(read_all, OPEN, "pipes-license") as history:
        assert b"Apache License" in b"".join(it.value for it in history.get(0)[:5])
    assert "${secret:/etc/millrace/secrets/vault:servers}" in pipes.stored()["connector-copy"]
    assert "bootstrap.servers = [[hidden]]" in pipes.worker_logs()


def test_faults_are_explained_and_a_failed_task_is_restarted(pipes, operator):
    source = {"topic": "pipes-unused"}
    pipes.connector("sized", FILES.format("Source"), source, {"batch.size": "size"})
    pipes.connector("absent", "example.Absent", {})
    pipes.connector("keyless", FILES.format("Source"), source, {"file": "other"})
    message = pipes.await_reason("streamconnector/sized", "InvalidConfig")
    assert "Invalid value [hidden] for configuration batch.size" in message
    assert FILES.format("Sink") in pipes.await_reason("streamconnector/absent", "ClassNotFound")
    assert '"other"' in pipes.await_reason("streamconnector/keyless", "SecretKeyNotFound")
    pipes.kubectl("delete", "streamconnectors", "sized", "absent", "keyless")

    assert "NoSuchFileException: [hidden]" in pipes.await_reason(SAVE, "TaskFailed")
    eventually("a restart", lambda: pipes.status_of(SAVE)["backoff"]["restarts"] > 0)
    eventually(
        "the task to fail again",
        lambda: pipes.worker_logs().count("NoSuchFileException: [hidden]") > 1,
    )
    check_secrets_are_hidden(pipes, operator)


def test_records_pass_after_the_loss_of_a_worker(pipes):
    lost = pipes.status_of(COPY)["tasks"][0]["worker"]
    pipes.force_delete(lost)
    # The pod has a moment left in which it may print these, to a log that nobody can read.
    meanwhile = pipes.send("meanwhile")

    def have_moved() -> bool:
        tasks = pipes.status_of(COPY)["tasks"] + pipes.status_of(PRINT)["tasks"]
        return [it["state"] == "Running" and it["worker"] != lost for it in tasks] == [True] * 3

    def are_copied() -> bool:
        with pipes.in_pod(read_all, OPEN, "pipes-copy.in") as history:
            return meanwhile <= {it.value.decode() for n in (0, 1) for it in history.get(n)}

    eventually("the statuses to name other workers", have_moved, 180)
    pipes.kubectl.await_ready(PIPES, COPY, PRINT)
    assert len(pipes.workers() - {lost}) == 2
    eventually("the source to have passed each line on", are_copied)
    pipes.await_printed(pipes.send("second"))


def test_a_renamed_connector_goes_on_from_its_offsets(pipes):
    """First the new name is applied before the old one is pruned, and then after it."""
    kubectl = pipes.kubectl
    config = {"topic": "pipes-renamed", "file": "/opt/kafka/LICENSE"}
    pipes.kubectl.await_ready(
        pipes.declare("Topic", "pipes-renamed", clusterRef={"name": "shared"})
    )
    lines = len((paths.ROOT / "LICENSE").read_text().splitlines())

    def copied() -> int:
        with pipes.in_pod(read_all, OPEN, "pipes-renamed") as history:
            return len(history.get(0))

    pipes.connector("first", FILES.format("Source"), config)
    eventually("the file to be copied", lambda: copied() == lines)
    pipes.connector("second", FILES.format("Source"), config)
    assert '"first"' in pipes.await_reason("streamconnector/second", "ChangeNotConfirmed")
    kubectl("delete", "streamconnector/first", "--timeout=120s")
    pipes.await_condition("streamconnector/second", "Ready")

    kubectl("delete", "streamconnector/second", "--wait=false")
    pipes.connector("third", FILES.format("Source"), config)
    pipes.await_condition("streamconnector/third", "Ready")
    eventually("the old name to go", lambda: pipes.stored()["connector-second"] == "")
    assert copied() == lines
    kubectl("delete", "streamconnector/third", "--timeout=120s")


def test_no_resource_gets_the_clusters_own_keys(pipes):
    kubectl, authority = pipes.kubectl, {"name": "shared-listeners-ca"}
    ours = {"clusterRef": {"name": "shared"}}
    volume = {"name": "loot", "secret": {"secretName": "shared-broker-tls"}}
    specs = {
        ("User", "thief"): {
            "authentication": {"passwordSecretRef": authority | {"key": "tls.key"}}
        },
        ("Mirror", "thief"): {
            "source": {"bootstrapServers": "127.0.0.1:1", "secretRef": authority}
        },
        ("Connect", "lister"): {"secrets": [authority], "replicas": 0},
        ("Connect", "mounter"): {"podTemplate": {"spec": {"volumes": [volume]}}, "replicas": 0},
    }
    before = kubectl.versions("secrets")
    resources = [pipes.declare(kind, name, **ours, **spec) for (kind, name), spec in specs.items()]
    for resource in resources:
        pipes.await_reason(resource, "SecretNotAllowed")
    assert kubectl.versions("secrets") == before
    kubectl("delete", *resources)


def test_connectors_pause_stop_and_go(pipes):
    kubectl = pipes.kubectl
    kubectl.patch(PRINT, {"state": "Paused", "tasksMax": 1})
    kubectl.patch(COPY, {"state": "Stopped"})
    pipes.connector("idle", FILES.format("Sink"), {"topics": "pipes-license"}, state="Stopped")
    idle = "streamconnector/idle"
    for resource, state, tasks in (
        (PRINT, "Paused", ["Paused"]),
        (COPY, "Stopped", []),
        (idle, "Stopped", []),
    ):
        pipes.await_condition(resource, "Ready")
        status = pipes.status_of(resource)
        assert status["connector"]["state"] == state
        assert [it["state"] for it in status.get("tasks", [])] == tasks
    kubectl("delete", idle)
    assert pipes.stored()["connector-idle"] == ""


def test_a_connector_goes_while_no_worker_runs_and_new_secrets_make_new_pods(pipes):
    kubectl = pipes.kubectl
    kubectl("scale", PIPES, "--replicas=0")
    pipes.await_reason(COPY, "AwaitingWorkers")
    kubectl("delete", "streamconnector/license", "--timeout=30s")
    assert pipes.stored()["connector-license"]

    def template() -> dict:
        return kubectl.get("deployment/pipes-connect")["spec"]["template"]

    before = template()
    kubectl.put_secret("vault", SECRET | {"file": "/tmp/mended"})
    pipes.rotate("pipes")
    eventually("a new template", lambda: template() != before)
    kubectl("scale", PIPES, "--replicas=1")
    for resource in (COPY, PRINT):
        kubectl.patch(resource, {"state": "Running"})
    for resource in (PIPES, COPY, PRINT, SAVE):
        pipes.await_condition(resource, "Ready")
    eventually("Connect to forget it", lambda: pipes.stored()["connector-license"] == "")


def test_records_pass_again_and_nothing_is_written_meanwhile(pipes, operator):
    def written() -> tuple:
        return pipes.kubectl.versions(OUR_KINDS), pipes.stored()

    before, began = written(), time.monotonic()
    # Brings the StreamConnect a pass. Each connector has one every 10 s.
    pipes.kubectl.annotate(f"pod/{pipes.workers().pop()}", "poked", "once")
    pipes.await_printed(pipes.send("third"))
    check_secrets_are_hidden(pipes, operator)
    time.sleep(max(began + 11 - time.monotonic(), 0))
    assert written() == before
