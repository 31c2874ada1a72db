"""Apache Kafka on loopback: the reference that Millrace and the tests themselves are held to."""

import base64
import functools
import hashlib
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path

from harness import cache, paths, ports, programs
from harness.login import java_stores
from harness.process import Process

_POMS = paths.ROOT / "tests" / "reference"

# The flags of Kafka's own start scripts.
_BROKER_JVM = [
    "-Xms1G",
    "-Xmx1G",
    "-XX:+UseG1GC",
    "-XX:MaxGCPauseMillis=20",
    "-XX:InitiatingHeapOccupancyPercent=35",
    "-XX:+ExplicitGCInvokesConcurrent",
    "-XX:MaxInlineLevel=15",
]
# A compiler thread that retired would take its CPU time along, by which the benchmark tells warmth.
_BROKER_JVM += ["-XX:-UseDynamicNumberOfCompilerThreads"]


class KafkaCluster:
    """KRaft brokers with ids from 0, and one controller: broker 0, or else a process apart.

    `racks` names each broker's rack, in the order of their ids. With `tls`, a listener's directory
    from `Authority`, all connections are TLS: those of clients, brokers and the controller.
    Only one that `is_measured` runs at full speed.
    """

    def __init__(
        self,
        folder: Path,
        size: int = 3,
        settings: Mapping[str, object] | None = None,
        first_port: int | None = None,
        racks: Sequence[str] | None = None,
        controller_apart: bool = False,
        tls: Path | None = None,
        is_measured: bool = False,
    ):
        assert racks is None or len(racks) == size, f"{size} brokers, but the racks {racks}"
        self._racks = racks
        self._protocol = "SSL" if tls else "PLAINTEXT"
        self._tls_settings = {}
        if tls:
            self._tls_settings = java_stores(tls / "ca.crt", tls)
            self._tls_settings["security.inter.broker.protocol"] = "SSL"
        first_port = first_port or ports.reserve(size)
        self.addresses = [f"{ports.HOST}:{first_port + n}" for n in range(size)]
        self.bootstrap = ",".join(self.addresses)
        self.folder = folder
        self._controller = ports.address()
        self._controller_id = size if controller_apart else 0
        nodes = range(size + controller_apart)
        self._configs = [self._write_config(n, settings or {}) for n in nodes]
        jvm = _BROKER_JVM if is_measured else [*_BROKER_JVM, *short_lived()]
        self.processes = [
            Process(java("kafka.Kafka", config, jvm=jvm), folder / f"kafka-{n}.log")
            for n, config in enumerate(self._configs)
        ]
        self.brokers = self.processes[:size]

    def start(self) -> None:
        self.format()
        for process in self.processes:
            process.start()
        for broker in self.brokers:
            broker.wait_until(
                "Kafka was up", lambda b=broker: "Kafka Server started" in b.output(), 300
            )

    def close(self) -> None:
        for process in self.processes:
            process.close()

    def format(self) -> None:
        # A leading letter, lest the id be taken for an option.
        cluster_id = base64.urlsafe_b64encode(b"\0" + uuid.uuid4().bytes[1:]).decode().rstrip("=")
        for config in self._configs:
            arguments = ["format", "--cluster-id", cluster_id, "--config", config]
            command = java("kafka.tools.StorageTool", *arguments, jvm=short_lived())
            programs.output(command, timeout_s=300)

    def _write_config(self, node: int, settings: Mapping[str, object]) -> Path:
        replicas, protocol = min(3, len(self.addresses)), self._protocol
        roles = {}
        if node < len(self.addresses):
            roles["broker"] = f"{protocol}://{self.addresses[node]}"
        if node == self._controller_id:
            roles["controller"] = f"CONTROLLER://{self._controller}"
        config = {
            "node.id": node,
            "process.roles": ",".join(roles),
            "listeners": ",".join(roles.values()),
            "advertised.listeners": next(iter(roles.values())),
            "controller.listener.names": "CONTROLLER",
            "controller.quorum.voters": f"{self._controller_id}@{self._controller}",
            "listener.security.protocol.map": f"{protocol}:{protocol},CONTROLLER:{protocol}",
            "log.dirs": self.folder / f"kafka-{node}",
            "offsets.topic.replication.factor": replicas,
            "transaction.state.log.replication.factor": replicas,
            "transaction.state.log.min.isr": min(2, replicas),
            **({"broker.rack": self._racks[node]} if self._racks and "broker" in roles else {}),
            **self._tls_settings,
            **settings,
        }
        return programs.write_properties(self.folder / f"kafka-{node}.properties", config)


def java(main_class: str, *arguments: object, jvm: list[str] | None = None) -> list[str]:
    """The command that runs one of Kafka's classes."""
    return ["java", *(jvm or []), "-cp", f"{jars()}/*", main_class, *map(str, arguments)]


def short_lived() -> list[str]:
    """The flags for a JVM that ends before the optimising compiler has repaid its CPU.

    Its class path must start with `jars()`, or it cannot use the class archive.
    """
    flags = ["-XX:TieredStopAtLevel=1"]
    if class_archive().exists():
        # A JVM that cannot use it does without, and must not say so in its output.
        flags += [f"-XX:SharedArchiveFile={class_archive()}", "-Xlog:cds*=off"]
    return flags


@functools.cache
def class_archive() -> Path:
    """Where `harness.class_archive` puts it. It suits only these jars and this build of Java."""
    runtime = hashlib.sha256(programs.output(["java", "--version"]).encode())
    return paths.CACHE / f"{jars().name}-classes-{runtime.hexdigest()[:12]}" / "classes.jsa"


def version() -> str:
    return next(jars().glob("kafka-clients-*.jar")).stem.removeprefix("kafka-clients-")


@functools.cache
def jars(part: str = "") -> Path:
    """The directory of Kafka's jars, or "connect" or "debezium". Maven fills it on first use."""
    pom = _POMS / part / "pom.xml"

    def fetch(folder: Path) -> None:
        goal = ["org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies"]
        goal += ["-DincludeScope=runtime", f"-DoutputDirectory={folder}"]
        programs.output(["mvn", "-B", "-q", "-f", pom, *goal], timeout_s=3600)

    return cache.filled(f"kafka-{hashlib.sha256(pom.read_bytes()).hexdigest()[:12]}", fetch)
