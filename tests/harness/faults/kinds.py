"""The faults. Each one strikes, shows that it took effect, and takes its cause away again."""

import contextlib
import errno
import functools
import os
import random
import re
import shutil
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from harness import segments
from harness.admin import Admin
from harness.faults.cluster import BROKERS, COORDINATOR, NetworkedCluster, host
from harness.faults.network import CLIENTS
from harness.faults.traffic import PARTITIONS, TOPIC, Traffic
from harness.process import Process, kill_together
from harness.reader import Reader
from harness.waiting import eventually

# What a broker logs when it finds damage before its checkpoint, and after it.
STOPS = "the replica stops until it is repaired"
DROPS = "dropping a torn write"
# A batch's checksum covers what follows this many bytes.
UNCHECKED_BYTES = 21


@dataclass
class Strike:
    """One fault's circumstances."""

    cluster: NetworkedCluster
    traffic: Traffic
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
        """The victim leaves every in-sync set, and writes go on without it."""
        eventually(
            f"broker {self.victim} to leave the in-sync sets",
            lambda: all(self.victim not in p.in_sync for p in self.witness.partitions(TOPIC)),
        )
        self.traffic.await_writes()
        self.linger()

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


def kill(strike: Strike) -> None:
    strike.broker.kill()
    strike.await_failover()


def kill_and_restart_at_once(strike: Strike) -> None:
    with strike.logging(strike.cluster.coordinator, "a broker registers"):
        strike.broker.kill()
        strike.broker.start()


def kill_with_coordinator(strike: Strike) -> None:
    kill_together([strike.broker, strike.cluster.coordinator])
    strike.linger()
    strike.cluster.coordinator.start()
    strike.await_failover()


def kill_all_brokers(strike: Strike) -> None:
    """The page cache outlives them, so even what was never synced must come back."""
    kill_together(strike.cluster.brokers)
    strike.linger()


def kill_all_and_truncate_one(strike: Strike) -> None:
    """No leader is left to say what was committed: the logs have to be compared."""
    kill_together(strike.cluster.brokers)
    _truncate(strike)


def freeze(strike: Strike) -> None:
    strike.broker.freeze()
    strike.await_failover()
    strike.broker.thaw()


def freeze_coordinator(strike: Strike) -> None:
    with strike.logging(strike.broker, "no word from a coordinator"):
        strike.cluster.coordinator.freeze()
    strike.linger()
    with strike.logging(strike.broker, "a coordinator is back"):
        strike.cluster.coordinator.thaw()


def cut_from_brokers(strike: Strike, both_ways: bool) -> None:
    with strike.cut_from([host(other) for other in strike.others], both_ways):
        eventually("an in-sync set to shrink", strike.has_shrunk)
        strike.linger()


def cut_from_coordinator(strike: Strike, both_ways: bool) -> None:
    with strike.cut_from([COORDINATOR], both_ways):
        strike.await_failover()


def cut_from_clients(strike: Strike, both_ways: bool) -> None:
    with strike.cut_from([CLIENTS], both_ways):
        eventually(
            "the writes to its partitions to stall",
            lambda: strike.traffic.is_stalled() or strike.victim not in strike.leaders(),
        )
        strike.linger()


def cut_from_all_but_clients(strike: Strike) -> None:
    """It goes on taking records that it can never commit, while another leads."""
    with strike.cut_from([COORDINATOR, *map(host, strike.others)], both_ways=True):
        strike.await_failover()


def truncate_tail(strike: Strike) -> None:
    strike.broker.kill()
    _truncate(strike)


def corrupt_segment(strike: Strike) -> None:
    """A clean stop leaves the broker no reason to check its logs: a consumer meets the damage."""
    strike.broker.terminate()
    partition = strike.chance.randrange(PARTITIONS)
    # Far from the log's start, which retention might take before anyone has read it.
    paths = [path for path in segments.files(strike.replica(partition)) if path.stat().st_size]
    path = strike.chance.choice(paths[-2:])
    batches = segments.batches_of(path)
    index = strike.chance.randrange(len(batches))
    at = sum(len(batch.data) for batch in batches[:index])
    at += strike.chance.randrange(UNCHECKED_BYTES, len(batches[index].data))
    data = bytearray(path.read_bytes())
    data[at] ^= 1 << strike.chance.randrange(8)
    path.write_bytes(data)

    with strike.logging(strike.broker, STOPS) as is_found:
        strike.broker.start()
        strike.cluster.await_whole()
        eventually(
            "a read to meet it", lambda: _read(strike, partition, batches[index]) or is_found()
        )
    eventually("the damage to go", lambda: not _holds(path, bytes(data)))


def wipe(strike: Strike) -> None:
    strike.broker.kill()
    shutil.rmtree(strike.cluster.data[strike.victim])
    strike.await_failover()


def fill_disk(strike: Strike) -> None:
    """Something else fills the volume, well into the broker's reserve."""
    with _ballast(strike, left_bytes=2 << 20):
        assert strike.broker.running, "the broker ended"


def take_last_block(strike: Strike) -> None:
    """A broker may not act on a state that it cannot store, so this one may have to exit."""
    with _ballast(strike, left_bytes=0):
        if strike.broker.end() != -signal.SIGKILL:
            last_line = strike.broker.output().splitlines()[-1]
            assert re.match("error: .*/state/.*No space left", last_line), last_line


@contextlib.contextmanager
def _ballast(strike: Strike, left_bytes: int) -> Iterator[None]:
    volume = strike.cluster.volumes[strike.victim]

    def holds_writes_up() -> bool:
        # Again and again, since retention makes room.
        with (volume / "ballast").open("ab", buffering=0) as file:
            try:
                file.write(bytes(max(0, shutil.disk_usage(volume).free - left_bytes)))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise
        return has_logged() and (strike.has_shrunk() or strike.traffic.is_stalled())

    has_logged = strike.watch(strike.broker, "the volume is full", "No space left")
    eventually("the full volume to hold writes up", holds_writes_up)
    strike.linger()
    yield
    (volume / "ballast").unlink()


def _truncate(strike: Strike) -> None:
    """Each of the stopped victim's logs loses its end, from the middle of a batch on."""
    for partition in range(PARTITIONS):
        paths = [path for path in segments.files(strike.replica(partition)) if path.stat().st_size]
        batches = segments.batches_of(paths[-1], may_be_torn=True)
        if batches:
            kept = strike.chance.randrange(len(batches))
            size = sum(len(batch.data) for batch in batches[:kept])
            os.truncate(paths[-1], size + strike.chance.randrange(1, len(batches[kept].data)))
    with strike.logging(strike.broker, DROPS, STOPS):
        strike.cluster.start()


def _read(strike: Strike, partition: int, batch: segments.Batch) -> None:
    """Reads the batch as a consumer in the victim's rack, who must be given it undamaged."""
    starts = [ledger.judged for ledger in strike.traffic.ledgers]
    ends = starts.copy()
    starts[partition], ends[partition] = batch.first_offset, batch.end_offset
    reader = Reader(strike.cluster.bootstrap, TOPIC, starts, {"client.rack": host(strike.victim)})
    with contextlib.closing(reader):
        reader.read_to(ends)
    for record in reader.history[partition]:
        strike.traffic.ledgers[partition].read(record)


def _holds(path: Path, data: bytes) -> bool:
    try:
        return path.read_bytes().startswith(data)
    except FileNotFoundError:
        return False


@dataclass(frozen=True)
class Kind:
    name: str
    inflict: Callable[[Strike], None]
    ends_victim: bool = False
    ends_others: bool = False


KINDS = [
    Kind("kill", kill, ends_victim=True),
    Kind("kill and restart at once", kill_and_restart_at_once, ends_victim=True),
    Kind("kill with the coordinator", kill_with_coordinator, ends_others=True),
    Kind("kill all brokers", kill_all_brokers, ends_others=True),
    Kind("kill all brokers and truncate one", kill_all_and_truncate_one, ends_others=True),
    Kind("freeze", freeze),
    Kind("freeze the coordinator", freeze_coordinator),
    *(
        Kind(f"{ways} cut from {whom}", functools.partial(cut, both_ways=ways == "two-way"))
        for ways in ("one-way", "two-way")
        for whom, cut in (
            ("brokers", cut_from_brokers),
            ("the coordinator", cut_from_coordinator),
            ("clients", cut_from_clients),
        )
    ),
    Kind("cut from all but clients", cut_from_all_but_clients),
    Kind("truncate the tail", truncate_tail, ends_victim=True),
    Kind("corrupt a segment", corrupt_segment, ends_victim=True),
    Kind("wipe", wipe, ends_victim=True),
    Kind("fill the disk", fill_disk),
    Kind("take the disk's last block", take_last_block, ends_victim=True),
]
