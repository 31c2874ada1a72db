"""What a fault is given: the cluster, its clients, a victim, and ways to see the effect."""

import contextlib
import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.admin import Admin
from harness.faults.archive import Archive
from harness.faults.cluster import BROKERS, NetworkedCluster, host
from harness.faults.traffic import TOPIC, Traffic
from harness.process import Process
from harness.stateful_load import StatefulLoad
from harness.waiting import eventually


@dataclass
class Strike:
    """One fault's circumstances."""

    cluster: NetworkedCluster
    traffic: Traffic
    stateful: StatefulLoad
    archive: Archive
    topic_id: str
    chance: random.Random
    victim: int
    # How long the fault goes on after it has taken effect.
    linger_s: float

    @property
    def broker(self) -> Process:
        return self.cluster.brokers[self.victim]

    @property
    def others(self) -> list[int]:
        return [broker for broker in BROKERS if broker != self.victim]

    @property
    def witness(self) -> Admin:
        return self.cluster.admin_of(self.others[0])

    def linger(self) -> None:
        time.sleep(self.linger_s)

    def await_failover(self) -> None:
        """The victim leaves every ISR, and writes and commits go on without it."""
        eventually(
            f"broker {self.victim} to leave the in-sync sets",
            lambda: all(self.victim not in p.in_sync for p in self.witness.partitions(TOPIC)),
        )
        self.traffic.await_service()
        self.linger()

    def await_service(self) -> None:
        """Every partition takes writes, the group commits, and transactions end."""
        self.traffic.await_service()
        self.stateful.await_progress()

    def restart_victim(self) -> None:
        self.broker.start()
        self.cluster.await_whole()

    def has_shrunk(self) -> bool:
        return any(p.in_sync != set(BROKERS) for p in self.witness.partitions(TOPIC))

    def leaders(self) -> set[int]:
        return {partition.leader for partition in self.witness.partitions(TOPIC)}

    def watch(self, process: Process, *phrases: str) -> Callable[[], bool]:
        """Returns a probe of whether the process has logged one of the phrases since this call."""
        start = process.log.stat().st_size

        def has_logged() -> bool:
            with process.log.open("rb") as log:
                log.seek(start)
                text = log.read().decode(errors="replace")
            return any(phrase in text for phrase in phrases)

        return has_logged

    @contextlib.contextmanager
    def logging(self, process: Process, *phrases: str) -> Iterator[Callable[[], bool]]:
        """At the end, waits until the process has logged one of the phrases since the start."""
        has_logged = self.watch(process, *phrases)
        yield has_logged
        process.wait_until(f"{process.log.stem} logged one of {phrases}", has_logged)

    @contextlib.contextmanager
    def cut_from(self, hosts: Sequence[str], both_ways: bool) -> Iterator[None]:
        network = self.cluster.network
        outward = [(host(self.victim), other) for other in hosts]
        inward = [(other, host(self.victim)) for other in hosts]
        network.cut(outward + inward if both_ways else self.chance.choice([outward, inward]))
        eventually("a packet to be dropped", network.dropped_packets)
        yield
        network.mend()

    def replica(self, partition: int) -> Path:
        return self.cluster.replica(self.victim, self.topic_id, partition)
