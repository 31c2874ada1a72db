"""One machine's clock deletes nothing, and time that has really passed does."""

import contextlib
import socket

import pytest
from confluent_kafka import Producer

from harness import clients, segments
from harness.batches import first_batch_of
from harness.clocks import DAY_S, Clock, Machine
from harness.commands import Commands, lines
from harness.millrace import ProcessCluster
from harness.raw import endpoint, produce
from harness.reader import read_all
from harness.waiting import eventually, throughout
from harness.writer import Writer

# Two rounds of retention.
RETENTION_ROUNDS_S = 11


def fill(cluster) -> None:
    """Each broker leads one partition and follows two."""
    cluster.admin.create_topic("t", 3)
    cluster.admin.await_in_sync("t")
    for partition in range(3):
        records = [{"value": b"%d" % n, "partition": partition} for n in range(1000)]
        assert Writer(cluster.bootstrap, "t").attempt(records) == list(range(1000))


def counts(cluster) -> list[int]:
    return [len(records) for records in read_all(cluster.bootstrap, "t").values()]


def has_warning(cluster, text: str) -> bool:
    return any(text in warning for warning in cluster.status()["warnings"])


def stores_everything(cluster) -> bool:
    topic_id = cluster.admin.topic_id("t")
    return all(segments.record_count(data / "logs" / topic_id) == 3000 for data in cluster.data)


def on_own_machines(cluster, tmp_path) -> list[Machine]:
    """The brokers', and last the coordinator's."""
    processes = [*cluster.brokers, cluster.coordinator]
    machines = [Machine(tmp_path, process.log.stem) for process in processes]
    for machine, process in zip(machines, processes, strict=True):
        machine.host(process)
    return machines


def test_a_brokers_clock_ahead_deletes_nothing_even_across_its_restart(unstarted, tmp_path):
    cluster, machine = unstarted, on_own_machines(unstarted, tmp_path)[1]
    cluster.start()
    fill(cluster)

    machine.clock.shift(8 * DAY_S)
    throughout("every replica keeps its records", lambda: stores_everything(cluster), 7, 0.5)
    cluster.brokers[1].kill()
    machine.reboot()
    cluster.brokers[1].start()
    cluster.admin.await_in_sync("t")
    throughout("they still do", lambda: stores_everything(cluster), RETENTION_ROUNDS_S, 0.5)
    eventually("the skew to show", lambda: has_warning(cluster, "clock of broker 1 is more"))

    for broker in (0, 2):
        cluster.brokers[broker].terminate()
        cluster.brokers[broker].start()
        cluster.admin.await_in_sync("t")
    assert counts(cluster) == [1000] * 3

    machine.clock.shift(0)
    eventually("the warning to go", lambda: not has_warning(cluster, "clock"))


def send_first_batch(cluster) -> int:
    """Of one idempotent producer, to the topic "s". Returns its offset."""

    def sent() -> list[int]:
        with socket.create_connection(endpoint(cluster.addresses[0]), timeout=60) as connection:
            error, offset = produce(connection, first_batch_of(1))
        assert error == 0
        return [offset]

    return eventually("the batch to be acknowledged", sent)[0]


def compacted_records(cluster) -> int:
    return segments.record_count(cluster.data[0] / "logs" / cluster.admin.topic_id("compacted"))


@pytest.fixture(scope="module")
def after_a_jump(tmp_path_factory):
    """The only broker has run 8 days ahead of the coordinator's machine, and has restarted so.

    Yields the cluster, and a transactional producer from before.
    """
    folder = tmp_path_factory.mktemp("jump")
    # The group coordinator looks for expired offsets every quarter of their retention.
    settings = {"offsets.retention.minutes": 2}
    with contextlib.closing(ProcessCluster(folder, 1, settings)) as cluster:
        machine, broker = on_own_machines(cluster, folder)[0], cluster.brokers[0]
        cluster.start()
        cluster.admin.create_topic("s", 1, 1, {"retention.ms": -1})
        assert send_first_batch(cluster) == 0
        producer = Producer(clients.settings(cluster.bootstrap, {"transactional.id": "id"}))
        producer.init_transactions(60)
        config = {"cleanup.policy": "compact", "segment.ms": 200, "min.cleanable.dirty.ratio": 0}
        cluster.admin.create_topic("compacted", 1, 1, config)
        writer = Writer(cluster.bootstrap, "compacted")
        for value in (b"old", None):
            writer.write(value, key=b"key")
        eventually("only the tombstone to be left", lambda: compacted_records(cluster) == 1)

        cluster.admin.commit_offsets("group", "s", [1])

        machine.clock.shift(8 * DAY_S)
        throughout("the broker runs", lambda: broker.running, 33)
        # The transaction coordinator looks for expired ids when it loads.
        broker.terminate()
        broker.start()
        cluster.await_brokers([0])
        throughout("the broker runs", lambda: broker.running, 3)
        yield cluster, producer


def test_a_clock_ahead_expires_no_tombstone(after_a_jump):
    assert compacted_records(after_a_jump[0]) == 1


def test_a_clock_ahead_expires_no_producer_state(after_a_jump):
    assert send_first_batch(after_a_jump[0]) == 0


def test_a_clock_ahead_expires_no_group_offset(after_a_jump):
    assert after_a_jump[0].admin.group_offsets("group", "s") == [1]


def test_a_clock_ahead_expires_no_transactional_id(after_a_jump):
    _, producer = after_a_jump
    producer.begin_transaction()
    producer.produce("s", b"in a transaction")
    producer.commit_transaction(60)


@pytest.mark.parametrize("wrong", [0, 3], ids=["broker", "coordinator"])
def test_data_is_not_stamped_by_a_clock_that_is_behind(unstarted, tmp_path, wrong):
    """It would expire as soon as the clock is right again."""
    cluster, machine = unstarted, on_own_machines(unstarted, tmp_path)[wrong]
    cluster.start()
    cluster.admin.create_topic("stamped", 3, config={"message.timestamp.type": "LogAppendTime"})
    cluster.admin.await_in_sync("stamped")
    millrace = Commands(f"--bootstrap={cluster.bootstrap}")
    millrace("produce stamped --partition 0", stdin=lines(range(1)))

    machine.clock.shift(-8 * DAY_S)
    eventually("the skew to show", lambda: has_warning(cluster, "behind the cluster's"), 20)
    for partition in range(3):
        millrace("produce stamped --partition", partition, stdin=lines(range(1)))
    first, *later = (record["timestamp"] for record in millrace.records("stamped --from start"))
    assert len(later) == 3
    assert all(first <= stamp < first + DAY_S * 1000 for stamp in later)


def test_a_cluster_that_was_off_for_a_week_resumes_retention(unstarted, tmp_path):
    cluster, machines = unstarted, on_own_machines(unstarted, tmp_path)
    cluster.start()
    fill(cluster)
    for process in reversed(cluster.processes):
        process.terminate()
    for machine in machines:
        machine.reboot()
        machine.clock.shift(8 * DAY_S)
    cluster.start()
    eventually("retention", lambda: cluster.admin.start_offsets("t") == [1000] * 3)


def test_the_only_machines_clock_is_trusted_once_its_jump_has_held(tmp_path):
    clock = Clock(tmp_path / "clock")
    with contextlib.closing(ProcessCluster(tmp_path)) as cluster:
        for process in cluster.processes:
            clock.give_to(process)
        cluster.start()
        fill(cluster)
        clock.shift(8 * DAY_S)
        cluster.brokers[0].terminate()
        cluster.brokers[0].start()
        throughout("the records stay", lambda: stores_everything(cluster), RETENTION_ROUNDS_S, 0.5)
        assert has_warning(cluster, "clock.jump.hold.ms")

        cluster.resize(3, "--set=clock.jump.hold.ms=2000")
        eventually("retention", lambda: cluster.admin.start_offsets("t") == [1000] * 3)
        eventually("the warning to go", lambda: not has_warning(cluster, "clock"))
