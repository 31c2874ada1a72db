"""Every client reads the batches that compaction has rewritten, across the gaps that it left."""

import contextlib

import pytest

from harness import segments
from harness.reader import read_all
from harness.waiting import eventually
from harness.writer import Writer
from interop import brokers, clients
from interop.stage import Stage

CONFIG = {
    "cleanup.policy": "compact",
    "segment.ms": 100,
    "max.compaction.lag.ms": 100,
    "min.cleanable.dirty.ratio": 0.01,
    "delete.retention.ms": 100,
}


def record(key: int, version: str | None) -> dict:
    return {"partition": 0, "key": f"key-{key}", "value": version and f"{version} {key} " * 50}


# In separate batches, of which compaction takes: all; the first, the last and others; the first
# record, a tombstone.
WRITES = [
    [record(key, "old") for key in range(30)],
    [record(key, "new") for key in range(31)],
    [record(1, None), *(record(key, "newest") for key in range(0, 31, 3))],
]
TICK = b"tick"


def survivors() -> list[tuple[int, str, str]]:
    log = [each for batch in WRITES for each in batch]
    last = {each["key"]: (offset, each["key"], each["value"]) for offset, each in enumerate(log)}
    return sorted(each for each in last.values() if each[2] is not None)


@pytest.fixture(scope="module")
def compacted(shared_cluster, tmp_path_factory):
    """A topic for each codec, in which only the survivors are left, and then some ticks."""
    with Stage(shared_cluster, tmp_path_factory.mktemp("compacted")) as stage:
        topics = {codec: stage.topic(codec, 1, config=CONFIG) for codec in segments.CODECS}
        driver = stage.driver(clients.JAVA)
        for codec, topic in topics.items():
            for records in WRITES:
                driver("produce", topic=topic, codec=codec, records=records)
        writers = [Writer(stage.bootstrap, topic) for topic in topics.values()]

        def is_compacted(topic: str) -> bool:
            # Kafka rolls a segment, and comes back for a tombstone, only after another write.
            for writer in writers:
                writer.write(b"", key=TICK)
            held = read_all(stage.bootstrap, topic)[0]
            assert [r.offset for r in held if r.key != TICK] == [each[0] for each in survivors()]
            return True

        for topic in topics.values():
            eventually(f"{topic} to be compacted", lambda t=topic: is_compacted(t), 120)
        yield topics


def test_rewritten_batches_keep_their_codec(stage, compacted):
    end = sum(map(len, WRITES))
    for codec, topic in compacted.items():
        folder = brokers.replica(stage.cluster, stage.admin.partitions(topic)[0].leader, topic)

        def stored(folder=folder) -> list[segments.Batch]:
            # The ticks are still being compacted, which replaces files.
            with contextlib.suppress(FileNotFoundError):
                return segments.batches(folder)

        kept = [offset for offset, _, _ in survivors()]
        batches = [b for b in eventually("the segments", stored) if b.first_offset < end]
        holding = [b for b in batches if any(b.first_offset <= n < b.end_offset for n in kept)]
        assert {batch.codec for batch in holding} == {codec}


@clients.each(clients.ALL)
def test_only_the_last_value_of_each_key_is_read(stage, compacted, client):
    topics = [compacted[codec] for codec in client.codecs]
    member = stage.group().join(client, topics=topics)

    def finished() -> set[str]:
        return {r.topic for r in member.records() if r.key == TICK.decode()}

    eventually("a tick from every topic", lambda: finished() == set(topics))
    for topic in topics:
        read = [r for r in member.records() if r.topic == topic and r.key != TICK.decode()]
        assert [(r.offset, r.key, r.value) for r in read] == survivors()
