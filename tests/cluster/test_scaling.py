"""Replicas move to brokers that come, and off those that go, while records are written."""

import contextlib
from collections import Counter

import pytest

from harness import backlog
from harness.backlog import MIB
from harness.millrace import ProcessCluster
from harness.waiting import eventually
from harness.workload import RECORDS, Workload


@pytest.fixture
def five(tmp_path):
    """Of which three have started."""
    with contextlib.closing(ProcessCluster(tmp_path, 5)) as cluster:
        cluster.resize(3, "--balancing-throttle=1Mi")
        for broker in cluster.brokers[:3]:
            broker.start()
        cluster.await_brokers(range(3))
        yield cluster


def test_out_and_in_through_crashes_and_out_again_over_the_old_volumes(five):
    admin = five.admin_of(0)
    admin.create_topic("live", 10)
    admin.create_topic("old", 5)
    backlog.fill(admin.bootstrap, "old", 5, 8)
    ids = [admin.topic_id("live"), admin.topic_id("old")]

    def await_shares(brokers: int) -> None:
        def is_even() -> bool:
            topics = admin.topics(internal=True)
            held = Counter(b for topic in topics.values() for it in topic for b in it.replicas)
            assert set(held) == {it.leader for it in topics["live"]} == set(range(brokers))
            assert max(held.values()) - min(held.values()) <= 2
            return five.status()["moves"] is None

        eventually(f"even shares on {brokers} brokers", is_even, 120)

    def grow() -> None:
        five.resize(5)
        five.brokers[3].start()
        five.brokers[4].start()

    with Workload(admin.bootstrap, "live", RECORDS // 5) as workload:
        workload.await_progress()
        grow()
        eventually("a copy to begin", lambda: five.stored_bytes(3, ids[1]))
        assert five.status()["moves"]["remainingBytes"] > 0
        for process in (five.coordinator, five.brokers[3], five.brokers[1]):
            process.kill()
            process.start()
        await_shares(5)
        workload.await_progress()

        five.resize(3)
        await_shares(3)
        eventually("the old copies to go", lambda: not any((five.data[4] / "logs").iterdir()))
        five.brokers[3].terminate()
        five.brokers[4].terminate()
        eventually("them to be forgotten", lambda: len(five.status()["brokers"]) == 3)
        workload.await_progress()

        grow()
        await_shares(5)
        assert workload.finish() == RECORDS // 5
    assert sum(admin.end_offsets("old")) == 8 * 64
    five.verify_replicas("live")
    five.verify_replicas("old")


def test_a_broker_receives_at_the_throttle_from_all_its_leaders_together(five):
    admin = five.admin_of(0)
    admin.create_topic_on("old", [[1], [2]])
    backlog.fill(admin.bootstrap, "old", 2, 18)
    topic_id = admin.topic_id("old")
    five.resize(1)
    backlog.verify_rate(lambda: five.stored_bytes(0, topic_id), MIB)
    eventually(
        "the move to end", lambda: [it.replicas for it in admin.partitions("old")] == [[0]] * 2
    )
    assert sum(admin.end_offsets("old")) == 18 * 64
