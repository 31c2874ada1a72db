"""A cluster in which each process has a host of its own, and each broker a small volume."""

import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

from harness.admin import Admin, Partition
from harness.faults.network import Network
from harness.millrace import Cluster, command_line
from harness.process import Process
from harness.waiting import eventually

BROKERS = range(3)
COORDINATOR = "coordinator"
VOLUME_BYTES = 96 << 20


def host(broker: int) -> str:
    """Its rack has the same name."""
    return f"broker-{broker}"


class NetworkedCluster(Cluster):
    def __init__(self, folder: Path, settings: Mapping[str, object]):
        self.network = Network([COORDINATOR, *map(host, BROKERS)])
        self._folder = folder
        coordinator_address = f"{self.network.addresses[COORDINATOR]}:9100"
        flags = {
            "listen": coordinator_address,
            "data-dir": folder / COORDINATOR,
            "brokers": len(BROKERS),
        }
        self.coordinator = self._process(COORDINATOR, command_line("coordinator", flags, settings))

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
                "data-dir": data[n],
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

    def await_whole(self) -> dict[str, list[Partition]]:
        """Waits until every broker says that every replica of every topic is in sync."""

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

    def keep_data(self) -> None:
        """Copies the brokers' folders off their volumes, which end with this process."""
        for broker, data in enumerate(self.data):
            if data.exists():
                shutil.copytree(data, self._folder / host(broker))

    def _process(self, name: str, command: list[str]) -> Process:
        command = [*self.network.on(name), *command, "--insecure"]
        return Process(command, self._folder / f"{name}.log")
