"""A cluster in which each process has a host of its own, and each broker a small volume."""

import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from harness.admin import Admin, Partition
from harness.clocks import Machine
from harness.commands import Commands
from harness.faults.network import Network
from harness.metrics import Page
from harness.millrace import Cluster, command_line
from harness.process import Process
from harness.waiting import eventually

BROKERS = range(3)
COORDINATOR = "coordinator"
VOLUME_BYTES = 96 << 20
MEMORY_LIMIT_BYTES = 256 << 20
METRICS_PORT = 9400
SETTINGS = {
    "replica.lag.time.max.ms": 2000,
    "group.initial.rebalance.delay.ms": 0,
    # A writer that outlives its topic would bring it back.
    "auto.create.topics.enable": "false",
    # Also for the groups' offsets, which are then compacted among the faults.
    "log.roll.ms": 15_000,
    # A pass of the scrubber every 8 s.
    "log.scrub.bytes.per.second": 32 << 20,
}


def host(broker: int) -> str:
    """Its rack has the same name."""
    return f"broker-{broker}"


class NetworkedCluster(Cluster):
    def __init__(self, folder: Path):
        self.network = Network([COORDINATOR, *map(host, BROKERS)])
        self.folder = folder
        # libfaketime leaves files there for every process that is killed.
        subprocess.run(["mount", "-t", "tmpfs", "shm", "/dev/shm"], check=True)
        self.machines: dict[Process, Machine] = {}
        coordinator_address = f"{self.network.addresses[COORDINATOR]}:9100"
        self._commands = Commands(f"--coordinator={coordinator_address}", "--insecure")
        flags = {
            "listen": coordinator_address,
            "data-dir": folder / COORDINATOR,
            "brokers": len(BROKERS),
        }
        self.coordinator = self._process(COORDINATOR, command_line("coordinator", flags, SETTINGS))

        self.volumes = [folder / f"volume-{n}" for n in BROKERS]
        data = [volume / "data" for volume in self.volumes]
        addresses = [f"{self.network.addresses[host(n)]}:9092" for n in BROKERS]
        self.brokers = []
        for n, volume in enumerate(self.volumes):
            volume.mkdir()
            mount = ["mount", "-t", "tmpfs", "-o", f"size={VOLUME_BYTES}", "volume", volume]
            subprocess.run(mount, check=True)
            flags = {
                "id": n,
                "rack": host(n),
                "coordinator": coordinator_address,
                "listen": addresses[n],
                "peer-listen": f"{self.network.addresses[host(n)]}:9200",
                "metrics-listen": f"{self.network.addresses[host(n)]}:{METRICS_PORT}",
                "data-dir": data[n],
                "memory-limit-mib": MEMORY_LIMIT_BYTES >> 20,
            }
            self.brokers.append(self._process(host(n), command_line("broker", flags)))
        super().__init__(addresses, data, [self.coordinator, *self.brokers])

    def start(self) -> None:
        """Starts whatever is not running."""
        for process in self.processes:
            assert not process.crashed, f"{process.log.stem} ended unasked"
            if not process.running:
                process.start()

    def admin_of(self, broker: int) -> Admin:
        return Admin(self.addresses[broker])

    def metrics_of(self, broker: int) -> Page:
        return Page(f"{self.network.addresses[host(broker)]}:{METRICS_PORT}")

    def status(self) -> dict:
        return eventually("the cluster's status", lambda: self._commands.json("cluster status"))

    def acknowledge_losses(self, losses: Sequence[dict]) -> None:
        self._commands("cluster acknowledge-loss", *(loss["id"] for loss in losses))

    def await_whole(self) -> dict[str, list[Partition]]:
        """Waits until every broker reports that every replica of every topic is in the ISR."""

        def views() -> list[dict[str, list[Partition]]]:
            found = [self.admin_of(broker).topics(internal=True) for broker in BROKERS]
            for broker, view in enumerate(found):
                for topic, partitions in view.items():
                    for index, partition in enumerate(partitions):
                        is_whole = partition.leader >= 0 and partition.in_sync == set(BROKERS)
                        assert is_whole, f"broker {broker} has {topic}/{index} as {partition}"
            return found

        for broker in self.brokers:
            broker.wait_until("it was ready", lambda b=broker: "in sync and ready" in b.output())
        return eventually("all replicas to be in sync", views, 120)[0]

    def verify_memory(self) -> None:
        """A cgroup would also count the volumes, which are in memory, so this stands in for it."""
        for broker in self.brokers:
            peak = broker.peak_resident_bytes()
            assert peak < MEMORY_LIMIT_BYTES, f"{broker.log.stem} has used {peak >> 20} MiB"

    def keep_data(self) -> None:
        """Copies the brokers' directories off their volumes, which end with this process."""
        for broker, data in enumerate(self.data):
            if data.exists():
                shutil.copytree(data, self.folder / host(broker))

    def _process(self, name: str, command: list[str]) -> Process:
        process = Process([*command, "--insecure"], self.folder / f"{name}.log")
        self.machines[process] = Machine(self.folder, name)
        self.machines[process].host(process)
        process.command[:0] = self.network.on(name)
        return process
