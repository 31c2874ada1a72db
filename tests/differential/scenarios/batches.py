"""Faulty batches, and idempotent producers."""

from differential.rig import topics
from differential.rig.log import fetch, produce, producer_id, reading, trim
from differential.rig.records import T0, Record, at, batch
from differential.rig.scenario import scenario

_SOUND = batch(at(1, 2))
_SKIPPING = [Record(delta=0), Record(delta=0)]

FAULTY = {
    "empty": b"",
    "no-records": batch([]),
    "cut-header": _SOUND[:20],
    "cut-records": _SOUND[:-3],
    "checksum": _SOUND[:-1] + b"\x01",
    "two-batches": _SOUND * 2,
    "magic-1": batch(magic=1),
    "magic-3": batch(magic=3),
    "base-offset": batch(base_offset=7),
    "count-high": batch(at(1, 2), Count=3, LastOffsetDelta=2),
    "count-low": batch(at(1, 2), Count=1, LastOffsetDelta=0),
    "last-delta": batch(at(1, 2), LastOffsetDelta=5),
    "control": batch(Attributes=0x20),
    "negative-sequence": batch(ProducerId=9, ProducerEpoch=0, BaseSequence=-1),
    "stray-bytes": _SOUND + b"\0\0\0",
    "deltas": batch(_SKIPPING),
    "deltas-compressed": batch(_SKIPPING, "gzip"),
    "not-gzip": batch(codec="gzip", payload=b"not gzip at all"),
    "unknown-codec": batch(Attributes=7),
}


def _without_the_offset(answer):
    """Whether one batch was accepted must not show in the response to the next."""
    for partition in answer.Responses[0].PartitionResponses:
        partition["BaseOffset"] = min(partition.BaseOffset, 0)


@scenario("Produce", only=[3, 8, -1])
def faulty_batch(c, version):
    t = topics.create(c)
    for label, records in FAULTY.items():
        produce(c, label, t, records, view=_without_the_offset)


@scenario("Produce", only=[-1])
def untrusted_header(c, version):
    t = topics.create(c)
    for codec in ("none", "gzip"):
        produce(c, f"max-timestamp-{codec}", t, batch(at(1, 9, 2), codec, MaxTimestamp=T0 + 500))
    fetch(c, "stored", reading(t))


@scenario("Produce", only=[3, 8, -1])
def idempotence(c, version):
    t, producer = topics.create(c), producer_id(c)

    def send(label, sequence, epoch=0, count=2):
        header = {"ProducerId": producer, "ProducerEpoch": epoch, "BaseSequence": sequence}
        produce(c, label, t, batch(at(*range(count)), **header))

    for sequence in range(0, 12, 2):
        send(f"sequence-{sequence}", sequence)
    send("retry-last", 10)
    send("retry-fifth-last", 2)
    send("retry-forgotten", 0)
    send("overlap", 10, count=3)
    send("gap", 13)
    send("new-epoch-not-from-0", 12, epoch=1)
    send("new-epoch", 0, epoch=1)
    send("old-epoch", 12)
    fetch(c, "stored", reading(t))


@scenario("Produce", only=[-1])
def idempotence_after_trimming(c, version):
    t = topics.create(c)
    header = {"ProducerId": producer_id(c), "ProducerEpoch": 0}
    produce(c, "first", t, batch(at(1, 2), BaseSequence=0, **header))
    trim(c, "trimmed", t.name, -1)
    produce(c, "retry", t, batch(at(1, 2), BaseSequence=0, **header))
    produce(c, "next", t, batch(at(3), BaseSequence=2, **header))


@scenario("InitProducerId")
def init_producer_id(c, version):
    producer = producer_id(c)

    def init(label, **fields):
        c.step(label, "InitProducerId", **{"TransactionalId": None} | fields)

    init("fresh", TransactionTimeoutMs=60_000)
    init("negative-timeout", TransactionTimeoutMs=-1)
    init("empty-transactional-id", TransactionalId="", TransactionTimeoutMs=60_000)
    init("again", ProducerId=producer, ProducerEpoch=0)
    init("id-without-epoch", ProducerId=producer)
    init("epoch-without-id", ProducerEpoch=0)
