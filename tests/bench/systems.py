"""The two systems, each as three brokers and the process that leads them."""

import contextlib
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from bench import loads
from harness import paths, ports
from harness.admin import Admin
from harness.certificates import Authority
from harness.kafka import KafkaCluster
from harness.login import Login
from harness.millrace import ProcessCluster
from harness.waiting import eventually

# So that a finished trial's files do not burden the next.
_KAFKA_SETTINGS = {"log.segment.delete.delay.ms": 1000}
_JVM_ON_SIGTERM = 143


class System:
    """Its processes have not been started. With `tls`, no connection is without it.

    Any name but "kafka" is Millrace: the tested build, or else `binary`.
    """

    def __init__(self, name: str, folder: Path, scale: float, tls: bool, binary: Path | None):
        self.name, self.folder = name, folder
        self.pause_s = min(1.5 * scale, 1.5) if name == "kafka" else 0
        leaf = Authority(folder / "listeners").issue_listener() if tls else None
        if name == "kafka":
            self.cluster = KafkaCluster(
                folder,
                settings=_KAFKA_SETTINGS,
                controller_apart=True,
                tls=leaf,
                is_measured=loads.IS_MEASURED,
            )
            self.cluster.format()
        else:
            self.cluster = ProcessCluster(folder)
            for process in self.cluster.processes:
                process.command[0] = str(binary or paths.binary())
            if leaf:
                self.cluster.certify(Authority(folder / "internal"))
                for n, address in enumerate(self.cluster.addresses):
                    self.cluster.replace_listeners(n, [f"name=tls,listen={address},tls={leaf}"])
        self.address = self.cluster.addresses[0]
        login = Login(self.cluster.addresses, leaf and leaf / "ca.crt")
        self.admin = Admin(login.bootstrap, login.librdkafka())
        # The light generator's options for reaching it.
        self.trust = {"ca": login.ca} if tls else {}

    def start(self) -> float:
        """Returns the seconds until a first topic is made, and a write to it acknowledged."""
        began = time.monotonic()
        for process in self.cluster.processes:
            process.start()
        loads.generate(self.address, "first", create=3, records=1, **self.trust)
        return time.monotonic() - began

    def limit_open_files(self, limit: int) -> None:
        for process in self.cluster.processes:
            process.command[:0] = [shutil.which("prlimit"), f"--nofile={limit}"]

    def compiling_s(self) -> float:
        """The CPU time of its JIT compilers."""
        return sum(process.cpu_s("CompilerThre") for process in self.cluster.processes)

    def evict_logs(self) -> None:
        """From the page cache."""
        os.sync()
        for folder, _, names in os.walk(self.folder):
            for name in (it for it in names if it.endswith(".log")):
                # A deleted topic's may go meanwhile.
                with contextlib.suppress(FileNotFoundError), Path(folder, name).open() as log:
                    os.posix_fadvise(log.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def stop_broker(self, broker: int) -> None:
        self.cluster.brokers[broker].terminate(_JVM_ON_SIGTERM if self.name == "kafka" else 0)

    def start_broker(self, broker: int) -> None:
        """Returns once the broker's replicas are back in the ISR."""
        process = self.cluster.brokers[broker]
        process.start()
        process.wait_until("it listened", lambda: ports.accepts(self.cluster.addresses[broker]))
        started = "Kafka Server started" if self.name == "kafka" else "in sync and ready"
        process.wait_until("it was up", lambda: started in process.output(), 600)
        self.await_in_sync()

    def await_in_sync(self) -> None:
        def is_whole() -> bool:
            partitions = [it for topic in self.admin.topics().values() for it in topic]
            return all(it.leader >= 0 and it.in_sync == set(it.replicas) for it in partitions)

        eventually("all replicas to be in sync", is_whole, 600)

    def create(self, topics: Sequence[str], partitions: int, config: dict | None = None) -> None:
        config = {"min.insync.replicas": 2, **(config or {})}
        for topic in topics:
            self.admin.create_topic(topic, partitions, config=config, timeout_s=600)
        eventually("the topics to be listed", lambda: set(topics) <= set(self.admin.topics()), 600)
        self.await_in_sync()

    @contextlib.contextmanager
    def topic(self, partitions: int = 12, config: dict | None = None) -> Iterator[str]:
        """A new one, of which no replica may be out of sync in the end."""
        name = f"topic-{time.monotonic_ns()}"
        self.create([name], partitions, config)
        # Kafka lists a new topic as in sync up to a second before its followers fetch it.
        time.sleep(self.pause_s)
        yield name
        for partition in self.admin.partitions(name):
            assert len(partition.in_sync) == 3, f"a replica fell out of sync: {partition}"
        self.admin.delete_topic(name)


@contextlib.contextmanager
def system(
    name: str, scale: float, tls: bool = False, binary: Path | None = None
) -> Iterator[System]:
    # In the cache, since /tmp may be held in memory.
    with tempfile.TemporaryDirectory(prefix="bench-", dir=paths.CACHE) as folder:
        made = System(name, Path(folder), scale, tls, binary)
        try:
            with contextlib.closing(made.cluster):
                yield made
        except Exception:
            for log in sorted(made.folder.glob("*.log")):
                print(f"--- {log.name}\n{log.read_text(errors='replace')[-4000:]}", file=sys.stderr)
            raise
