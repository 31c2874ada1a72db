"""One machine's clock deletes nothing, and time that has really passed does."""

import contextlib

import pytest
from confluent_kafka import Producer

from harness import clients, segments
from harness.clocks import DAY_S, Clock, Machine
from harness.commands import Commands, lines
from harness.millrace import ProcessCluster
from harness.reader import read_all
from harness.waiting import eventually, throughout
from harness.writer import Writer

# Two rounds of retention.
RETENTION_ROUNDS_S = 11
GROUPS = [f"group-{n}" for n in range(12)]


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
    for group in GROUPS:
        cluster.admin.commit_offsets(group, "t", [1, 2, 3])
    producers = []
    for n in range(6):
        producers.append(Producer(clients.settings(cluster.bootstrap, {"transactional.id": n})))
        producers[-1].init_transactions(60)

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
    assert [cluster.admin.group_offsets(group, "t") for group in GROUPS] == [[1, 2, 3]] * 12
    # A producer whose transactional id had expired would fail here.
    for producer in producers:
        producer.begin_transaction()
        producer.produce("t", b"in a transaction", partition=0)
        producer.commit_transaction(60)

    machine.clock.shift(0)
    eventually("the warning to go", lambda: not has_warning(cluster, "clock"))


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
