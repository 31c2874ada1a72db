"""Produce: where it goes, and what a topic's settings make of it."""

from differential.rig import log, topics
from differential.rig.groups import Group
from differential.rig.log import fetch, produce, reading, writing
from differential.rig.records import CODECS, T0, Record, at, batch
from differential.rig.scenario import scenario
from differential.rig.topics import TIMEOUT_MS, Topic

DAY_MS = 86_400_000


@scenario("Produce")
def produce_routing(c, version):
    t, missing = topics.create(c, replicas=[[0, 1], [0, 1]]), topics.missing(c)

    def send(label, *data):
        c.step(label, "Produce", Acks=-1, TimeoutMs=TIMEOUT_MS, TopicData=data)

    produce(c, "acks-1", t, batch(at(1, 2)), Acks=1)
    for codec in CODECS:
        produce(c, codec, t, batch(at(3, 5, 4), codec))
    odd = [Record(None), Record(b"", b""), Record(key=None, headers=[(b"h", None), (b"h", b"")])]
    produce(c, "nulls-and-empties", t, batch(odd))
    for acks in (-2, 2):
        produce(c, f"acks-{acks}", t, batch(), Acks=acks)
    # From version 10 these two name the leader (KIP-951).
    produce(c, "follower", t, batch(), to=1)
    produce(c, "no-replica", t, batch(), to=2)
    for partition in (-1, 2):
        produce(c, f"partition-{partition}", t, batch(), partition)
    send("no-topics")
    send("no-partitions", writing(t, b"") | {"PartitionData": []})
    send("mixed", writing(t, batch(), 1), writing(missing, batch()))
    if version < 13:
        send("odd-names", *(writing(Topic(name, t.id), batch()) for name in topics.ODD_NAMES))
    fetch(c, "stored", reading(t, partitions=[0, 1]))
    send("twice", writing(t, batch(at(1)), 1), writing(t, batch(at(2, 3)), 1))


@scenario("Produce", only=[3, -1])
def produce_unacknowledged(c, version):
    t = topics.create(c)
    for label, topic in {"accepted": t, "refused": topics.missing(c)}.items():
        connection = c.connect(0)
        c.start(None, "Produce", connection, Acks=0, TopicData=[writing(topic, batch())])
        produce(c, f"after-{label}", t, batch(), to=connection)


@scenario("Produce", only=[7, -1])
def size_limit(c, version):
    fits, large = batch([Record(b"x" * 200)]), [Record(b"x" * 201)]
    t = topics.create(c, config={"max.message.bytes": len(fits)})
    produce(c, "exactly", t, fits)
    produce(c, "one-more", t, batch(large))
    produce(c, "compressed-to-fit", t, batch(large, "gzip"))
    u = topics.create(
        c, "u", config={"max.message.bytes": len(fits), "compression.type": "uncompressed"}
    )
    produce(c, "inflated-by-the-broker", u, batch(large, "gzip"))


@scenario("Produce", only=[3, 8, -1])
def timestamps(c, version):
    stamped = topics.create(c, "stamped", config={"message.timestamp.type": "LogAppendTime"})
    for codec in ("none", "gzip"):
        produce(c, f"append-time-{codec}", stamped, batch(at(1, 2), codec))
    fetch(c, "append-time-stored", reading(stamped))
    log.list_offsets(c, "append-time-found", stamped.name, T0 + 100)
    t = topics.create(c, config={"message.timestamp.before.max.ms": 2 * DAY_MS})
    for label, time in {"old": T0 - 2 * DAY_MS, "ahead": T0 + 2 * DAY_MS, "none": -1}.items():
        produce(c, label, t, batch([Record(), Record(time=time)]))
    fetch(c, "stored", reading(t))


@scenario("Produce", only=[7, 8, -1])
def compacted(c, version):
    t = topics.create(c, config={"cleanup.policy": "compact"})
    for codec in ("none", "gzip"):
        produce(c, f"keyless-{codec}", t, batch([Record(), Record(key=None)], codec))
    produce(c, "two-keyless", t, batch([Record(key=None)] * 2))
    mixed = [Record(key=None), Record(), Record(time=T0 + 2 * DAY_MS), Record(key=None), Record()]
    for codec in ("none", "gzip"):
        produce(c, f"keyless-and-ahead-{codec}", t, batch(mixed, codec))
    produce(c, "empty-key", t, batch([Record(key=b"")]))
    produce(c, "tombstone", t, batch([Record(None)]))
    fetch(c, "stored", reading(t))


@scenario("Produce", only=[-1])
def recompression(c, version):
    made = {}
    for target in ("uncompressed", *CODECS[1:]):
        t = made[target] = topics.create(c, target, config={"compression.type": target})
        for codec in CODECS:
            produce(c, f"{codec}-to-{target}", t, batch(at(1, 3, 2), codec))
        stored = fetch(c, f"stored-{target}", reading(t)).Responses[0].Partitions[0].Records
        # The suite cannot open every codec, so the broker opens what it wrote.
        first = stored[: 12 + int.from_bytes(stored[8:12])]
        produce(c, f"{target}-back", made["uncompressed"], first)
    fetch(c, "opened", reading(made["uncompressed"]))
    produce(c, "to-zstd-from-an-old-client", made["zstd"], batch(), version=6)
    for old in (9, 10):
        fetch(c, f"zstd-topic-to-fetch-v{old}", reading(made["zstd"]), version=old)


@scenario("Produce", only=[3, -1])
def internal_write(c, version):
    group = Group(c)
    found = topics.describe(c, topics.OFFSETS, group.broker)
    leader = next(p.LeaderId for p in found.Partitions if p.PartitionIndex == 0)
    produce(c, "refused", Topic(topics.OFFSETS, found.TopicId), batch(), to=leader)
