"""Faults that end or stop processes, and that take what a machine had not flushed."""

import contextlib
import os
import shutil
import time

from confluent_kafka import OFFSET_STORED, TopicPartition

from harness import segments
from harness.faults import traffic
from harness.faults.cluster import BROKERS
from harness.faults.strike import Strike
from harness.faults.traffic import PARTITIONS
from harness.process import kill_together
from harness.waiting import eventually
from harness.writer import Writer

# What a broker logs when it finds corruption before its checkpoint, and after it.
FINDINGS = ("the replica stops until it is repaired", "found a corrupt range", "a torn write")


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
    """The page cache outlives the processes, so even data that was never fsynced must survive."""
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
    with strike.logging(strike.broker, "the coordinator's health checks have stopped"):
        strike.cluster.coordinator.freeze()
    strike.linger()
    with strike.logging(strike.broker, "the coordinator's health checks have resumed"):
        strike.cluster.coordinator.thaw()


def truncate_tail(strike: Strike) -> None:
    strike.broker.kill()
    _truncate(strike)


def wipe(strike: Strike) -> None:
    strike.broker.kill()
    shutil.rmtree(strike.cluster.data[strike.victim])
    strike.await_failover()


def power_cut(strike: Strike) -> None:
    """All replicas of a topic of its own lose ten records, which a group had read.

    That is beyond the fault budget, so the loss must be reported, and nothing else may be skipped.
    """
    cluster, topic = strike.cluster, f"power-cut-{strike.chance.getrandbits(32)}"
    cluster.admin.create_topic(topic, 1, config={"segment.ms": 3_600_000})
    cluster.await_whole()
    writer, topic_id = Writer(cluster.bootstrap, topic), cluster.admin.topic_id(topic)
    assert [writer.write(b"before") for _ in range(20)] == [*range(20)]
    cluster.admin.commit_offsets(topic, topic, [20])
    # Health checks tell the coordinator what is committed, and nothing shows when one has.
    time.sleep(2)

    kill_together(cluster.brokers)
    for broker in BROKERS:
        cluster.machines[cluster.brokers[broker]].reboot()
        (path,) = segments.files(cluster.replica(broker, topic_id, 0))
        os.truncate(path, sum(len(batch.data) for batch in segments.batches_of(path)[:10]))
    cluster.start()
    cluster.await_whole()
    reported = [loss for loss in cluster.status()["losses"] if _names(loss, topic)]
    assert reported, "the loss is not reported"
    cluster.coordinator.kill()
    cluster.coordinator.start()

    written = [b"after %d" % number for number in range(15)]
    writer = Writer(cluster.bootstrap, topic, {"enable.idempotence": True})
    assert writer.attempt({"value": value} for value in written) == [*range(10, 25)]
    read = _resume(strike, topic, last=written[-1])
    assert read[-len(written) :] == written, f"the group skipped records, and read {read}"
    kept = {loss["id"] for loss in cluster.status()["losses"]}
    assert {loss["id"] for loss in reported} <= kept, "a restart of the coordinator hid the loss"
    cluster.acknowledge_losses(reported)
    cluster.admin.delete_topic(topic)


def _names(loss: dict, topic: str) -> bool:
    return any((it["topic"], it["firstOffset"]) == (topic, 10) for it in loss["ranges"])


def _resume(strike: Strike, topic: str, last: bytes) -> list[bytes]:
    """What the group of that name reads from its committed offset on."""
    values = []
    settings = {"auto.offset.reset": "error"}
    with contextlib.closing(traffic.group_client(strike.cluster.bootstrap, topic, settings)) as it:
        it.assign([TopicPartition(topic, 0, OFFSET_STORED)])

        def has_read_all() -> bool:
            values.extend(message.value() for message in it.consume(100, 0.1))
            return last in values

        eventually("the group to read the last record", has_read_all)
    return values


def _truncate(strike: Strike) -> None:
    """Each of the stopped victim's logs loses its end, from the middle of a batch on."""
    for partition in range(PARTITIONS):
        paths = [path for path in segments.files(strike.replica(partition)) if path.stat().st_size]
        batches = segments.batches_of(paths[-1], may_be_torn=True)
        if batches:
            kept = strike.chance.randrange(len(batches))
            size = sum(len(batch.data) for batch in batches[:kept])
            os.truncate(paths[-1], size + strike.chance.randrange(1, len(batches[kept].data)))
    with strike.logging(strike.broker, *FINDINGS):
        strike.cluster.start()
