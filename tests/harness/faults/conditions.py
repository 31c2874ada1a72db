"""Faults that cost no replica, and so stay in place while another fault strikes and heals."""

import contextlib
import shutil
import time
from collections.abc import Iterator

from harness import contents
from harness.clocks import DAY_S
from harness.faults import archive
from harness.faults.cluster import BROKERS, COORDINATOR, MEMORY_LIMIT_BYTES, SETTINGS, host
from harness.faults.strike import Strike
from harness.faults.traffic import TOPIC
from harness.millrace import ProcessCluster
from harness.waiting import eventually
from harness.writer import Writer

# Brokers apply retention every 5 s.
RETENTION_ROUND_S = 6
CONSUMERS = 25


@contextlib.contextmanager
def wrong_clock(strike: Strike, days: int, of_coordinator: bool = False) -> Iterator[None]:
    cluster = strike.cluster
    clock = cluster.machines[cluster.coordinator if of_coordinator else strike.broker].clock

    def await_skew(expected_s: int) -> None:
        def is_reported() -> bool:
            status = cluster.status()
            skew_ms = status["brokers"][strike.victim]["clockSkewMs"]
            if of_coordinator:
                skew_ms = status["coordinatorClockSkewMs"]
            assert abs((skew_ms or 0) / 1000 - expected_s) < 60, f"a skew of {skew_ms} ms"
            return True

        eventually(f"a skew of {expected_s} s to be reported", is_reported, pause_s=0.3)

    clock.shift(days * DAY_S)
    await_skew(days * DAY_S)
    since = time.monotonic()
    _verify_stamps(strike)
    yield
    time.sleep(max(0, since + RETENTION_ROUND_S - time.monotonic()))
    clock.shift(0)
    await_skew(0)


def _verify_stamps(strike: Strike) -> None:
    """A record that was stamped in the past would expire once the clock is right again."""
    cluster, topic = strike.cluster, f"stamped-{strike.chance.getrandbits(32)}"
    cluster.admin.create_topic_on(topic, [[strike.victim, *strike.others]])
    cluster.admin.set_config(topic, "message.timestamp.type", "LogAppendTime")
    cluster.await_whole()
    Writer(cluster.bootstrap, topic, {"enable.idempotence": True}).write(b"stamped")
    (record,) = contents.read(cluster.bootstrap, topic)
    assert abs(record.timestamp[1] / 1000 - time.time()) < 3600, f"it is stamped wrongly: {record}"
    cluster.admin.delete_topic(topic)


@contextlib.contextmanager
def running_copy(strike: Strike) -> Iterator[None]:
    """A snapshot of all four directories runs on other ports, and deletes its topics."""
    cluster, folder = strike.cluster, strike.cluster.folder / "copy"
    for process in cluster.processes:
        process.freeze()
    shutil.copytree(cluster.folder / COORDINATOR, folder / COORDINATOR)
    for broker in BROKERS:
        shutil.copytree(cluster.data[broker], folder / host(broker))
    for process in cluster.processes:
        process.thaw()
    term = cluster.status()["term"]

    with contextlib.closing(ProcessCluster(folder, settings=SETTINGS)) as copy:
        for broker in BROKERS:
            copy.brokers[broker].command.append(f"--rack={host(broker)}")
        for process in copy.processes:
            process.command.append("--insecure")
        copy.start()
        copy.admin.await_in_sync(archive.TOPIC)
        assert Writer(copy.bootstrap, archive.TOPIC).write(b"in the copy") == archive.RECORDS
        for topic in (TOPIC, archive.TOPIC):
            copy.admin.delete_topic(topic)
        assert cluster.status()["term"] == term, "the original's coordinator was deposed"
        yield
        copy.await_brokers(BROKERS)
    shutil.rmtree(folder)


@contextlib.contextmanager
def backlog(strike: Strike) -> Iterator[None]:
    """Consumers ask the victim for more than its memory limit, all at once."""
    starts = [0] * archive.PARTITIONS
    settings = {"max.partition.fetch.bytes": 8 << 20, "socket.timeout.ms": 60_000}

    def fetched_bytes() -> float:
        page = strike.cluster.metrics_of(strike.victim)
        found = page.series("millrace_broker_fetched_bytes_total", topic=archive.TOPIC)
        return sum(value for _, value in found)

    # The next fault strikes among the reads.
    goal = fetched_bytes() + MEMORY_LIMIT_BYTES // 2
    readers = [strike.archive.reader(strike.victim, starts, settings) for _ in range(CONSUMERS)]
    eventually("the victim to serve the backlog", lambda: fetched_bytes() > goal, pause_s=0.2)
    strike.cluster.verify_memory()
    yield
    for reader in readers:
        with contextlib.closing(reader):
            reader.read_to([archive.RECORDS] * archive.PARTITIONS)
        strike.archive.verify_history(reader, starts)
        reader.history.clear()
