"""Faults of a broker's volume. Each stays in place while the other brokers must serve."""

import contextlib
import resource
import socket
import subprocess
import time
from collections.abc import Iterator

from harness import raw
from harness.faults.strike import Strike
from harness.loops import Loops
from harness.process import TIED
from harness.volumes import Volume
from harness.waiting import eventually
from harness.writer import Writer

# Well into the broker's reserve.
NEARLY_FULL_BYTES = 2 << 20
IDLE_CLIENTS = 100
WRITING_CALLS = "pwrite64,pwritev,fsync,fdatasync,ftruncate,fallocate"


def take_last_block(strike: Strike) -> None:
    """Also whatever the broker frees. If it then cannot store the metadata, it counts as dead."""
    with strike.logging(strike.broker, "the volume is full"), _ballast(strike, left_bytes=0):
        _await_handover(strike, "full", None)


def restart_while_full(strike: Strike) -> None:
    """It starts without a free block, and may keep the little that it frees."""
    with _ballast(strike, NEARLY_FULL_BYTES) as volume:
        _await_handover(strike, "full")
        strike.chance.choice([strike.broker.kill, strike.broker.terminate])()
        volume.fill()
        with strike.logging(strike.cluster.coordinator, "a broker registers"):
            strike.broker.start()
        _await_handover(strike, "full")


def fill_and_kill_another(strike: Strike) -> None:
    """One replica is left, so writes must wait. They resume while the volume is still full."""
    other = strike.cluster.brokers[strike.chance.choice(strike.others)]
    with _ballast(strike, NEARLY_FULL_BYTES):
        _await_handover(strike, "full")
        other.kill()
        eventually("writes to stall", strike.traffic.is_stalled)
        other.start()
        _await_handover(strike, "full")


def hang(strike: Strike) -> None:
    with _delayed_writes(strike, delay_ms=3_600_000):
        _await_handover(strike, "slow", "failing")


def slow_down(strike: Strike) -> None:
    with _delayed_writes(strike, delay_ms=1500):
        _await_handover(strike, "slow")


def exhaust_descriptors(strike: Strike) -> None:
    """Idle clients take every descriptor that is left, while a new partition needs files."""
    cluster, topic = strike.cluster, f"new-{strike.chance.getrandbits(32)}"
    cluster.admin.create_topic_on(topic, [[strike.victim, *strike.others]] * 2)
    cluster.await_whole()
    writer = Writer(cluster.bootstrap, topic, {"enable.idempotence": True})
    writer.write(b"before", partition=0)
    soft, hard = resource.prlimit(strike.broker.pid, resource.RLIMIT_NOFILE)
    address = raw.endpoint(cluster.addresses[strike.victim])
    with contextlib.ExitStack() as idle_clients:
        with strike.logging(strike.broker, "Too many open files"):
            limits = (strike.broker.open_files(), hard)
            resource.prlimit(strike.broker.pid, resource.RLIMIT_NOFILE, limits)
            for _ in range(IDLE_CLIENTS):
                idle_clients.enter_context(socket.create_connection(address))
        assert writer.write(b"meanwhile", partition=1) == 0
        strike.traffic.await_service()
        strike.linger()
    resource.prlimit(strike.broker.pid, resource.RLIMIT_NOFILE, (soft, hard))
    cluster.verify_replicas(topic)
    cluster.admin.delete_topic(topic)


def _await_handover(strike: Strike, *conditions: str | None) -> None:
    """The disk is reported, the others lead and stay in the ISR, and clients are served."""

    def is_reported() -> bool:
        assert strike.broker.running, "the broker ended"
        found = strike.cluster.status()["brokers"][strike.victim]["disk"]
        assert found in conditions, f"its disk is {found}"
        return True

    def has_handed_over() -> bool:
        for topic, partitions in strike.witness.topics(internal=True).items():
            for partition in partitions:
                assert partition.leader in strike.others, f"{topic} has {partition}"
                assert partition.in_sync >= set(strike.others), f"{topic} has {partition}"
        return True

    eventually(f"broker {strike.victim}'s disk to be {conditions}", is_reported, pause_s=0.3)
    eventually(f"broker {strike.victim} to hand over", has_handed_over)
    strike.await_service()
    strike.linger()
    assert strike.broker.running, "the broker ended"


@contextlib.contextmanager
def _ballast(strike: Strike, left_bytes: int) -> Iterator[Volume]:
    """Something else fills the volume, again and again, since the broker makes room."""
    volume = Volume(strike.cluster.volumes[strike.victim])

    def top_up() -> None:
        volume.fill(left_bytes)
        time.sleep(0.05)

    loops = Loops()
    loops.start(top_up)
    yield volume
    loops.stop()
    loops.check()
    volume.remove_ballast()


@contextlib.contextmanager
def _delayed_writes(strike: Strike, delay_ms: int) -> Iterator[None]:
    """strace holds each thread that writes to a file, as a disk would. It needs no real root."""
    injection = [f"--trace={WRITING_CALLS}", f"--inject={WRITING_CALLS}:delay_enter={delay_ms}ms"]
    command = ["strace", "-f", "-qq", "--output=/dev/null", f"--attach={strike.broker.pid}"]
    with subprocess.Popen([*TIED, *command, *injection]) as tracer:
        try:
            yield
        finally:
            tracer.kill()
