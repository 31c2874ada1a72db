"""Records through real clients, and how they reach the disk."""

import pytest

from harness import programs
from harness.needs import need_program
from harness.workload import RECORDS, Workload
from harness.writer import Writer


@pytest.mark.parametrize("codec", ["none", "gzip", "snappy", "lz4", "zstd"])
def test_batches_are_stored_in_their_producers_codec(cluster, codec):
    cluster.admin.create_topic("t", 3)
    with Workload(cluster.bootstrap, "t", producer={"compression.type": codec}) as workload:
        assert workload.finish() == RECORDS
    # librdkafka leaves a batch alone if it is too small to gain.
    batches = cluster.verify_replicas("t")
    assert {b.codec for b in batches if b.end_offset - b.first_offset >= 20} == {codec}


def test_kcat_gets_back_its_keys_headers_and_values(cluster):
    """Debian's kcat has a librdkafka that silently stops compressing if Produce v0 is missing."""
    need_program("kcat")
    cluster.admin.create_topic("t", 1)

    def kcat(*arguments: str, text: str = "") -> str:
        command = ["kcat", "-b", cluster.bootstrap, "-t", "t", *arguments]
        return programs.output(command, text, timeout_s=120)

    lines = [f"key-{n}:värde {n}" for n in range(RECORDS)]
    durable = ("-X", "acks=all", "-X", "enable.idempotence=true")
    kcat("-P", "-K:", "-z", "gzip", "-H", "origin=kcat", *durable, text="\n".join(lines))

    read = kcat("-C", "-e", "-q", "-o", "beginning", "-f", r"%o %h %k:%s\n").splitlines()
    assert len(read) == RECORDS
    for offset, line in enumerate(lines):
        assert read[offset] == f"{offset} origin=kcat {line}"
    assert kcat("-C", "-e", "-q", "-o", "-1") == f"värde {RECORDS - 1}\n"
    assert "gzip" in {batch.codec for batch in cluster.verify_replicas("t")}


def test_with_flush_messages_1_every_replica_syncs_before_the_acknowledgement(unstarted, tmp_path):
    need_program("strace")
    cluster, writes = unstarted, 20
    traces = [tmp_path / f"broker-{n}.trace" for n in range(3)]
    for broker, trace in zip(cluster.brokers, traces, strict=True):
        # With -D the broker is still the child. A call is printed before its caller goes on.
        tracing = ["strace", "-D", "-f", "-y", "--seccomp-bpf", "--trace=fsync,fdatasync"]
        broker.command[:0] = [*tracing, f"--output={trace}"]
    cluster.start()

    def syncs(topic_id: str) -> list[int]:
        return [
            sum(topic_id in line and ".log>" in line for line in trace.read_text().splitlines())
            for trace in traces
        ]

    ids = {}
    for topic, config in (("synced", {"flush.messages": 1}), ("default", {})):
        cluster.admin.create_topic(topic, 1, config=config)
        cluster.admin.await_in_sync(topic)
        ids[topic] = cluster.admin.topic_id(topic)
    synced, default = (Writer(cluster.bootstrap, topic) for topic in ids)
    for _ in range(writes):
        before = syncs(ids["synced"])
        synced.write(b"record")
        assert all(now > then for now, then in zip(syncs(ids["synced"]), before, strict=True))
        default.write(b"record")
    assert max(syncs(ids["default"])) < writes
