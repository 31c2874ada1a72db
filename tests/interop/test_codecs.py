"""What each client compresses is stored as it came, and read back."""

from harness import segments
from harness.history import Record
from interop import brokers, clients

# These compress well: some clients send a batch plain unless the codec makes it smaller.
RECORDS = [Record(n, b"key-%d" % n, b"value %d " % n * 100) for n in range(200)]


@clients.each(clients.ALL)
def test_every_codec_is_stored_and_read_back(stage, client):
    topics = {codec: stage.topic(codec, partitions=1) for codec in client.codecs}
    records = [{"partition": 0, "key": r.key.decode(), "value": r.value.decode()} for r in RECORDS]
    driver = stage.driver(client)
    for codec, topic in topics.items():
        driver("produce", topic=topic, codec=codec, records=records)

    group = stage.group()
    group.join(client, topics=list(topics.values()))
    for codec, topic in topics.items():
        group.await_read(topic, {0: RECORDS})
        leader = stage.admin.partitions(topic)[0].leader
        stored = segments.batches(brokers.replica(stage.cluster, leader, topic))
        assert {batch.codec for batch in stored} == {codec}
        assert stored[-1].end_offset == len(RECORDS)
