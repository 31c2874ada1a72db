"""Millrace on loopback: as separate processes, and as `millrace dev`."""

import json
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from harness import paths, ports, programs, segments
from harness.admin import Admin
from harness.certificates import Authority
from harness.login import Login
from harness.process import Process
from harness.waiting import eventually


class Cluster:
    """The base of both forms. Its directory holds the data, and each process's `NAME.log`."""

    def __init__(self, addresses: list[str], data: list[Path], processes: list[Process]):
        self.addresses = addresses
        self.data = data
        self.processes = processes
        self.bootstrap = ",".join(addresses)
        self.admin = Admin(self.bootstrap)
        self._security: dict[str, str] = {}

    def replica(self, broker: int, topic_id: str, partition: int) -> Path:
        found = list((self.data[broker] / "logs" / topic_id).glob(f"{partition}.*"))
        assert len(found) == 1, f"broker {broker} has {found} for partition {partition}"
        return found[0]

    def stored_bytes(self, broker: int, topic_id: str) -> int:
        return segments.size(self.data[broker] / "logs" / topic_id)

    def verify_replicas(self, topic: str) -> list[segments.Batch]:
        """Waits for full ISRs, checks that all replicas hold the same batches, and returns them."""
        partitions = self.admin.await_in_sync(topic)
        topic_id, ends = self.admin.topic_id(topic), self.admin.end_offsets(topic)
        batches = []
        for index, partition in enumerate(partitions):
            folders = [self.replica(broker, topic_id, index) for broker in partition.replicas]
            batches += segments.verify_identical(folders, ends[index])
        return batches

    def serve_metrics(self) -> list[str]:
        """Gives each process a `--metrics-listen`, and returns those."""
        addresses = [ports.address() for _ in self.processes]
        for process, address in zip(self.processes, addresses, strict=True):
            process.command.append(f"--metrics-listen={address}")
        return addresses

    def close(self) -> None:
        """Ends all processes, and fails if one had ended by itself or panicked."""
        crashed = [process.log.stem for process in self.processes if process.crashed]
        for process in self.processes:
            process.close()
        assert not crashed, f"ended unasked: {crashed}"
        for log in (process.log for process in self.processes if process.log.exists()):
            panics = [line for line in log.read_bytes().splitlines() if b"panicked at" in line]
            assert not panics, f"{log.stem} panicked"


class ProcessCluster(Cluster):
    """A coordinator and its brokers. A test may add to their commands before it starts them."""

    def __init__(self, folder: Path, size: int = 3, settings: Mapping[str, object] | None = None):
        self.coordinator_address = ports.address()
        flags = {
            "listen": self.coordinator_address,
            "data-dir": folder / "coordinator",
            "brokers": size,
        }
        command = command_line("coordinator", flags, settings)
        self.coordinator = Process(command, folder / "coordinator.log")

        addresses = [ports.address() for _ in range(size)]
        data = [folder / f"broker-{n}" for n in range(size)]
        self.peer_addresses = [ports.address() for _ in range(size)]
        self.brokers = []
        for n in range(size):
            flags = {
                "id": n,
                "coordinator": self.coordinator_address,
                "listen": addresses[n],
                "peer-listen": self.peer_addresses[n],
                "data-dir": data[n],
            }
            self.brokers.append(Process(command_line("broker", flags), folder / f"broker-{n}.log"))
        super().__init__(addresses, data, [self.coordinator, *self.brokers])

    def replace_listeners(self, broker: int, specs: Sequence[str]) -> None:
        process, dropped = self.brokers[broker], ("--listen=", "--listener=")
        kept = [word for word in process.command if not word.startswith(dropped)]
        process.command = [*kept, *(f"--listener={spec}" for spec in specs)]

    def reach_by(self, login: Login) -> None:
        """From now on, `admin` and the waits use it."""
        self.addresses, self.bootstrap = list(login.addresses), login.bootstrap
        self._security = login.librdkafka()
        self.admin = Admin(self.bootstrap, self._security)

    def certify(self, authority: Authority) -> list[Path]:
        """Gives each process a `--tls-dir`. Returns the coordinator's, and that of the brokers."""
        ours, theirs = authority.issue("coordinator"), authority.issue("broker")
        for process in self.processes:
            process.command.append(f"--tls-dir={ours if process is self.coordinator else theirs}")
        return [ours, theirs]

    def start(self) -> None:
        for process in self.processes:
            process.start()
        for broker, address in zip(self.brokers, self.addresses, strict=True):
            broker.wait_until("it listened", lambda a=address: ports.accepts(a))
        self.await_brokers(range(len(self.brokers)))

    def await_brokers(self, live: Sequence[int]) -> None:
        """Waits until each of these brokers lists exactly these."""
        for admin in map(self.admin_of, live):
            eventually(f"brokers {list(live)}", lambda a=admin: a.brokers() == set(live))

    def resize(self, size: int, *flags: str) -> None:
        """Declares another number of brokers, and starts the coordinator on that."""
        if self.coordinator.running:
            self.coordinator.terminate()
        self.coordinator.set_flag("brokers", size)
        self.coordinator.command += flags
        self.coordinator.start()

    def status(self) -> dict:
        command = command_line("cluster", {})
        command += ["status", f"--coordinator={self.coordinator_address}", "--output=json"]
        return json.loads(programs.output(command))

    def admin_of(self, broker: int) -> Admin:
        return Admin(self.addresses[broker], self._security)


class DevCluster(Cluster):
    def __init__(self, folder: Path):
        first_port = ports.reserve(3)
        self.folder = folder / "dev"
        flags = {"port": first_port, "data-dir": self.folder}
        self.process = Process(command_line("dev", flags), folder / "dev.log")
        addresses = [f"{ports.HOST}:{first_port + n}" for n in range(3)]
        super().__init__(addresses, [self.folder / f"broker-{n}" for n in range(3)], [self.process])

    def start(self) -> str:
        """Returns the line that says it is ready."""

        def ready_lines() -> list[str]:
            return [line for line in self.process.output().splitlines() if line.startswith("ready")]

        self.process.start()
        self.process.wait_until("it was ready", ready_lines)
        return ready_lines()[0]


def command_line(
    subcommand: str, flags: Mapping[str, object], settings: Mapping[str, object] | None = None
) -> list[str]:
    return [
        str(paths.binary()),
        subcommand,
        *(f"--{flag}={value}" for flag, value in flags.items()),
        *(f"--set={key}={value}" for key, value in (settings or {}).items()),
    ]


def refusal(command: Sequence[str]) -> str:
    """Runs a command that must print one line, on standard error, and exit 1. Returns the line."""
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (1, ""), done.stderr
    assert len(done.stderr.splitlines()) == 1, done.stderr
    return done.stderr
