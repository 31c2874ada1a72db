"""Writes a data directory that every later version must open, and records what it holds.

usage, in `tests`: python -m cluster.stored.write NAME

A new format gets a new directory. An old directory is never written again.
"""

import contextlib
import itertools
import json
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

from confluent_kafka import Consumer, Producer, TopicPartition

from harness import clients, segments, stored
from harness.history import numbered
from harness.millrace import ProcessCluster
from harness.reader import read_all
from harness.waiting import eventually

FOREVER = str(2**63 - 1)
SEGMENT_MS = 1000
# No timeout can be longer than 25 days, so this one has expired whenever the sample is opened.
TRANSACTION_TIMEOUT_MS = 15_000
FIRST_TIMESTAMP = 1_700_000_000_000
# This file only sets space aside, and the broker makes it again.
SPACE_ONLY = shutil.ignore_patterns("reserve")


class Author:
    """`expected` comes from what was sent and acknowledged, and not from reading it back."""

    def __init__(self, cluster: ProcessCluster):
        self.cluster, self.admin = cluster, cluster.admin
        self.expected = {"cluster_id": self.admin.cluster_id(), "topics": {}, "groups": {}}
        self._timestamps = itertools.count(FIRST_TIMESTAMP, 1000)

    def write_all(self) -> None:
        self.write_truncated()
        self.write_plain()
        self.write_compressed()
        self.write_compacted()
        self.admin.create_topic("deleted", 1, replicas=1)
        self.admin.delete_topic("deleted")
        for protocol in ("classic", "consumer"):
            self.write_group(protocol)
        self.write_transactional()

    def write_truncated(self) -> None:
        """A stored loss, and two groups whose offsets lie past it: one from before, one after."""
        (log,) = self._topic("truncated", {})
        producer, broker = self._producer({}), self.cluster.brokers[0]
        log["committed"] = self._send(producer, "truncated", [(b"kept", b"1")] * 2)
        self._send(producer, "truncated", [(b"lost", b"2")] * 2)
        self.admin.commit_offsets("before-loss", "truncated", [4])
        (segment,) = segments.files(self._replica("truncated"))
        # Health checks tell the coordinator what is committed, and nothing shows when one has.
        time.sleep(3)
        broker.kill()
        os.truncate(segment, len(segments.batches_of(segment)[0].data))
        broker.start()
        losses = eventually("the loss", lambda: self.cluster.status()["losses"])
        log["committed"] += self._send(self._producer({}), "truncated", [(b"new", b"3")] * 3)
        log["end"] = len(log["committed"])
        self.admin.commit_offsets("after-loss", "truncated", [4])
        self.expected["losses"] = [loss["id"] for loss in losses]
        self.expected["groups_of_truncated"] = {"before-loss": [2], "after-loss": [4]}

    def write_plain(self) -> None:
        """An idempotent producer's indexed segments, two epochs, and a log start inside a batch."""
        (log,) = self._topic("plain", {"segment.ms": str(SEGMENT_MS), "max.message.bytes": "99999"})
        producer, lines = self._producer({"enable.idempotence": True}), []
        for segment in range(4):
            if segment == 2:
                self.cluster.brokers[0].terminate()
                self.cluster.brokers[0].start()
                self.cluster.await_brokers([0])
            time.sleep(SEGMENT_MS / 1000 * 1.2)
            for batch in range(3):
                records = [(b"%d.%d.%d" % (segment, batch, n), b"%d" % n * 4000) for n in range(3)]
                lines += self._send(producer, "plain", records)
        lines += self._send(
            producer, "plain", [(None, b"no key"), (b"empty", b""), (b"null", None)]
        )
        floor = 13
        self.admin.delete_records("plain", floor)
        replica = self._replica("plain")
        eventually("the first segment to go", lambda: int(segments.files(replica)[0].stem) > 0)
        assert len({batch.leader_epoch for batch in segments.batches(replica)}) == 2
        log.update(start=floor, end=len(lines), committed=lines[floor:])

    def write_compressed(self) -> None:
        """A batch in each codec. The topic's other partition stays empty."""
        log, _ = self._topic("compressed", {}, partitions=2)
        for codec in segments.CODECS:
            producer = self._producer({"compression.type": codec})
            records = [numbered(number) for number in range(180, 184)]
            log["committed"] += self._send(producer, "compressed", records)
        log["end"] = len(log["committed"])
        codecs = {batch.codec for batch in segments.batches(self._replica("compressed"))}
        assert codecs == set(segments.CODECS), codecs

    def write_compacted(self) -> None:
        """Fully compacted, with a gap between batches and a tombstone that stays."""
        config = {
            "cleanup.policy": "compact",
            "segment.ms": str(SEGMENT_MS),
            "min.cleanable.dirty.ratio": "0",
            "delete.retention.ms": FOREVER,
        }
        (log,) = self._topic("compacted", config)
        producer, last = self._producer({}), {}
        for keys, value in (("abcde", b"1"), ("bd", b"2"), ("c", None), ("bdf", b"3")):
            records = [(key.encode(), value) for key in keys]
            last.update(zip(keys, self._send(producer, "compacted", records), strict=True))
            log["end"] += len(records)
        log["committed"] = sorted(last.values(), key=lambda line: int(line.split()[0]))
        bootstrap = self.cluster.bootstrap
        eventually("compaction", lambda: len(read_all(bootstrap, "compacted")[0]) == len(last))

    def write_group(self, protocol: str) -> None:
        consumer = self._consumer(protocol, {"group.protocol": protocol})
        consumer.subscribe(["plain"])
        eventually("an assignment", lambda: (consumer.poll(0.1), consumer.assignment())[1])
        for offset in (15, 20 + len(protocol)):
            position = TopicPartition("plain", 0, offset, f"at {offset}")
            consumer.commit(offsets=[position], asynchronous=False)
        self.expected["groups"][protocol] = [offset, position.metadata]
        consumer.close()

    def write_transactional(self) -> None:
        """Each transaction also moves a group's offset. The open one holds a committed one back."""
        (log,) = self._topic("transactional", {})
        timeout = {"transaction.timeout.ms": TRANSACTION_TIMEOUT_MS}
        ended, left_open = (self._producer({"transactional.id": n, **timeout}) for n in "ab")
        consumer = self._consumer("transactional", {})
        for producer in (ended, left_open):
            producer.init_transactions(60)
        steps = [(ended, "commit"), (ended, "abort"), (left_open, "open"), (ended, "commit")]
        for number, (producer, outcome) in enumerate(steps):
            producer.begin_transaction()
            lines = self._send(producer, "transactional", [(outcome.encode(), b"%d" % number)] * 2)
            log["committed" if outcome == "commit" else "aborted"].extend(lines)
            # The open transaction's marker is written when the sample is opened.
            log["end"] += len(lines) + 1
            if number < 3:
                position = TopicPartition("plain", 0, 30 + number, outcome)
                producer.send_offsets_to_transaction([position], consumer.consumer_group_metadata())
            if outcome == "commit":
                producer.commit_transaction(60)
            elif outcome == "abort":
                producer.abort_transaction(60)
        self.expected["groups"]["transactional"] = [30, "commit"]
        consumer.close()
        eventually("markers", lambda: self.admin.end_offsets("transactional") == [log["end"] - 1])

    def _topic(self, name: str, config: dict[str, str], partitions: int = 1) -> list[dict]:
        config = {"retention.ms": "-1", **config}
        self.admin.create_topic(name, partitions, replicas=1, config=config)
        logs = [{"start": 0, "end": 0, "committed": [], "aborted": []} for _ in range(partitions)]
        topic_id = self.admin.topic_id(name)
        self.expected["topics"][name] = {"id": topic_id, "config": config, "partitions": logs}
        return logs

    def _send(self, producer: Producer, topic: str, records: list[tuple]) -> list[str]:
        """One batch, to the first partition. Returns a line for each record."""
        sent, answers = [], []
        producer.list_topics(topic, 60)
        for key, value in records:
            timestamp, headers = next(self._timestamps), [("n", b"%d" % len(sent))]
            fields = {"timestamp": timestamp, "headers": headers}
            producer.produce(topic, value, key, 0, lambda *it: answers.append(it), **fields)
            sent.append((timestamp, key, value, headers))
        assert producer.flush(60) == 0
        assert not any(error for error, _ in answers), answers
        offsets = [message.offset() for _, message in answers]
        return [stored.describe(at, *record) for at, record in zip(offsets, sent, strict=True)]

    def _producer(self, settings: dict) -> Producer:
        return Producer(clients.settings(self.cluster.bootstrap, {"linger.ms": 1000, **settings}))

    def _consumer(self, group: str, settings: dict) -> Consumer:
        own = {"group.id": group, "enable.auto.commit": False, **settings}
        return Consumer(clients.settings(self.cluster.bootstrap, own))

    def _replica(self, topic: str) -> Path:
        return self.cluster.replica(0, self.admin.topic_id(topic), 0)


def main(name: str) -> None:
    target = stored.FOLDERS / name
    assert not target.exists(), f"{target} exists"
    with tempfile.TemporaryDirectory() as scratch:
        with contextlib.closing(stored.cluster_in(Path(scratch))) as cluster:
            cluster.start()
            author = Author(cluster)
            author.write_all()
            for process in reversed(cluster.processes):
                process.terminate()
        assert "timed out" not in cluster.brokers[0].output(), "no transaction was left open"
        for part in stored.DATA:
            shutil.copytree(Path(scratch) / part, target / part, ignore=SPACE_ONLY)
    for pattern in ("*.index", "*.producers", "*.*.log", "clean-shutdown"):
        assert list(target.rglob(pattern)), f"no file is like {pattern}"
    (target / stored.EXPECTED).write_text(json.dumps(author.expected, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
