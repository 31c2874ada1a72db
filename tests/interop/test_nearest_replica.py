"""KIP-392: a consumer that names its rack reads from the replica there."""

from harness.waiting import eventually
from interop import brokers, clients


@clients.each([clients.CONFLUENT, clients.FRANZ_GO])
def test_records_come_from_the_replica_in_the_rack(stage, client):
    topic = stage.topic(partitions=1)
    written = stage.fill(topic)
    groups = [stage.group(rack) for rack in brokers.RACKS]
    for group, rack in zip(groups, brokers.RACKS, strict=True):
        group.join(client, topics=[topic], rack=rack)

    # One of them is the leader, and two are followers.
    for broker, group in enumerate(groups):
        group.await_read(topic, written)
        sources = eventually("a report of the source", lambda g=group: g.live[0].events("fetched"))
        assert {source["broker"] for source in sources} == {broker}
