"""Runs faults one after another, some in pairs. After each, the cluster heals and is checked."""

import contextlib
import itertools
import random
import re
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from confluent_kafka import KafkaException

from harness import segments
from harness.faults import traffic, usage
from harness.faults.archive import Archive
from harness.faults.cluster import BROKERS, NetworkedCluster
from harness.faults.kinds import CONDITIONS, KINDS, Condition, Kind
from harness.faults.strike import Strike
from harness.faults.traffic import PARTITIONS, TOPIC, Traffic
from harness.reader import Reader
from harness.stateful_load import StatefulLoad
from harness.waiting import eventually

T = TypeVar("T")

TOPIC_CONFIG = {
    "min.insync.replicas": 2,
    "segment.bytes": 1 << 20,
    "retention.bytes": 4 << 20,
    # Only a wrong clock could make a day pass.
    "retention.ms": 86_400_000,
}
# The newest records of a partition, which fill well under `retention.bytes` and so must be there.
RETAINED_RECORDS = 4000
# A group that commits once, at the start.
IDLE_GROUP, IDLE_OFFSETS = "idle", [100 + partition for partition in range(PARTITIONS)]
MAX_LINGER_S = 6
# A restarted broker opens files until retention has replaced every segment, some five minutes on.
# That must fit in the third quarter.
SHORTEST_MEASURED_S = 1500


class Run:
    """With no duration, each kind of fault strikes once and ends as soon as it has taken effect."""

    def __init__(self, folder: Path, seed: int, duration_s: float, only: str):
        """`only` is a regular expression for the names of the faults."""
        self._seed, self._duration_s = seed, duration_s
        self._kinds = [kind for kind in KINDS if re.search(only, kind.name)]
        self._conditions = [it for it in CONDITIONS if re.search(only, it.name)]
        assert self._kinds, f"{only} names no fault that can strike by itself"
        self._cluster = NetworkedCluster(folder)
        # From half time on, this broker and the coordinator keep their processes, and their leaks.
        self._spared = random.Random(seed).choice(BROKERS)
        self._struck: Counter[str] = Counter()
        self._samples = {process: [] for process in self._cluster.processes}

    def play(self) -> None:
        say(f"seed {self._seed}")
        try:
            with contextlib.closing(self._cluster):
                self._begin()
                for kind, condition, chance in self._schedule():
                    self._strike(kind, condition, chance)
                self._stateful.verify()
                self._stateful.close()
                self._traffic.close()
        except BaseException:
            self._cluster.keep_data()
            raise
        self._report()

    def _begin(self) -> None:
        cluster = self._cluster
        cluster.start()
        cluster.await_whole()
        cluster.admin.create_topic(TOPIC, PARTITIONS, config=TOPIC_CONFIG)
        cluster.await_whole()
        self._topic_id = cluster.admin.topic_id(TOPIC)
        with contextlib.closing(traffic.group_client(cluster.bootstrap, IDLE_GROUP)) as idle:
            _retry("a first commit", lambda: traffic.commit(idle, dict(enumerate(IDLE_OFFSETS))))
        self._archive = Archive(cluster)
        self._stateful = StatefulLoad(cluster.bootstrap)
        self._traffic = Traffic(cluster.bootstrap)
        self._traffic.await_writes()
        self._judge()
        self._started = time.monotonic()

    def _schedule(self) -> Iterator[tuple[Kind, Condition | None, random.Random]]:
        """Rounds of every kind, shuffled. No fault's draws depend on how an earlier one went."""
        for number in itertools.count() if self._duration_s else [0]:
            order = random.Random(f"{self._seed} {number}")
            kinds = order.sample(self._kinds, len(self._kinds))
            # In each round of a long run, every condition accompanies two kinds.
            conditions = self._conditions * (2 if self._duration_s else 1)
            conditions += [None] * (len(kinds) - len(conditions))
            order.shuffle(conditions)
            for kind, condition in zip(kinds, conditions, strict=False):
                if self._progress() >= 1:
                    return
                if not (kind.ends_others and self._progress() >= 0.5):
                    yield kind, condition, random.Random(f"{self._seed} {number} {kind.name}")
            if self._duration_s:
                self._stateful.verify()

    def _progress(self) -> float:
        return (time.monotonic() - self._started) / self._duration_s if self._duration_s else 0

    def _strike(self, kind: Kind, condition: Condition | None, chance: random.Random) -> None:
        self._traffic.resume()
        with self._holding(condition, chance):
            candidates = chance.sample(BROKERS, len(BROKERS))
            if kind.ends_victim and self._progress() >= 0.5:
                candidates.remove(self._spared)
            leaders = {partition.leader for partition in self._cluster.await_whole()[TOPIC]}
            victim = max(candidates, key=lambda broker: broker in leaders)
            kind.inflict(self._announce(kind.name, victim, chance))
            self._cluster.start()
            self._cluster.await_whole()
            self._traffic.await_writes()
        self._judge()
        self._sample()

    @contextlib.contextmanager
    def _holding(self, condition: Condition | None, chance: random.Random) -> Iterator[None]:
        if not condition:
            yield
            return
        # Every quarter must show the spared broker's memory after the same faults.
        victim = self._spared if self._progress() >= 0.5 else chance.choice(BROKERS)
        strike = self._announce(condition.name, victim, chance)
        with condition.hold(strike):
            strike.await_service()
            yield

    def _announce(self, name: str, victim: int, chance: random.Random) -> Strike:
        linger_s = chance.choice([0, chance.uniform(0, MAX_LINGER_S)]) if self._duration_s else 0
        say(f"{name}: broker {victim}, lingering {linger_s:.1f} s")
        self._struck[name] += 1
        clients = self._traffic, self._stateful, self._archive
        return Strike(self._cluster, *clients, self._topic_id, chance, victim, linger_s)

    def _judge(self) -> None:
        """With writes paused: the history, a fresh read, the files, the idle group, the losses."""
        cluster, ledgers = self._cluster, self._traffic.ledgers
        self._traffic.pause()
        ends = cluster.admin.end_offsets(TOPIC)
        starts = [max(0, end - RETAINED_RECORDS) for end in ends]
        with contextlib.closing(Reader(cluster.bootstrap, TOPIC, starts)) as reader:
            reader.read_to(ends)
        cluster.await_whole()
        for partition, (ledger, start, end) in enumerate(zip(ledgers, starts, ends, strict=True)):
            records = reader.history[partition]
            offsets = [record.offset for record in records]
            assert offsets == [*range(start, end)], f"partition {partition} reads as {offsets}"
            for record in records:
                ledger.read(record)
            ledger.judge(end)
            self._compare_replicas(partition, start, end)
        with contextlib.closing(traffic.group_client(cluster.bootstrap, IDLE_GROUP)) as idle:
            offsets = _retry("the idle group's offsets", lambda: traffic.committed(idle))
        assert offsets == IDLE_OFFSETS, f"the idle group's offsets are now {offsets}"
        self._archive.verify_replicas()
        cluster.verify_memory()
        # After a crash of all replicas, the coordinator cannot rule a loss out, and says so.
        if losses := cluster.status()["losses"]:
            assert not any(loss["certain"] for loss in losses), f"it reports {losses}"
            cluster.acknowledge_losses(losses)

    def _compare_replicas(self, partition: int, start: int, end: int) -> None:
        replicas = [self._cluster.replica(n, self._topic_id, partition) for n in BROKERS]
        while True:
            # Retention may take a segment between the listing and the reading.
            with contextlib.suppress(FileNotFoundError):
                segments.verify_identical(replicas, end, kept_from=start)
                return

    def _sample(self) -> None:
        used = [0, *(shutil.disk_usage(volume).used for volume in self._cluster.volumes)]
        for (process, samples), disk_bytes in zip(self._samples.items(), used, strict=True):
            memory_kib, files = process.allocated_bytes() >> 10, process.open_files()
            samples.append(usage.Sample(self._progress(), memory_kib, files, disk_bytes >> 10))
        figures = (f"{p.log.stem} {s[-1][1:]}" for p, s in self._samples.items())
        say(f"  healed; KiB of memory, open files, KiB on disk: {', '.join(figures)}")

    def _report(self) -> None:
        for fault in [*self._kinds, *self._conditions]:
            say(f"{self._struck[fault.name]:5} {fault.name}")
        records = sum(ledger.judged for ledger in self._traffic.ledgers)
        commits = self._traffic.member.commits.count
        say(f"{self._struck.total()} faults, {records} records, {commits} commits")
        if self._duration_s < SHORTEST_MEASURED_S:
            return
        steady = (self._cluster.coordinator, self._cluster.brokers[self._spared])
        measured = [(p.log.stem, s, 0.5 if p in steady else 0) for p, s in self._samples.items()]
        for name, samples, since in measured:
            levels = {measure: usage.levels(samples, measure, since) for measure in usage.SLACK}
            say(f"{name}{' (spared)' if since else ''}, earlier peak and late median: {levels}")
        for name, samples, since in measured:
            usage.verify_flat(name, samples, since)


def say(text: str) -> None:
    """With the time as the servers' logs have it."""
    print(time.strftime("%H:%M:%S", time.gmtime()), text, flush=True)


def _retry(what: str, call: Callable[[], T]) -> T:
    def attempt() -> list[T]:
        try:
            return [call()]
        except KafkaException as error:
            raise AssertionError(error) from error

    return eventually(what, attempt)[0]
