"""Each client's own administration of topics and groups.

A change reaches each broker in its own time, so every look after one is repeated.
"""

import pytest

from harness.waiting import eventually
from interop import brokers, clients
from interop.driver import Refused


@clients.each(clients.WITH_ADMIN)
def test_the_life_of_a_topic(stage, client):
    ask, topic = stage.driver(client), stage.name("topic")

    def await_config(key: str, value: str) -> None:
        eventually(f"{key}={value}", lambda: ask("describe_config", topic=topic)[key] == value)

    ask("create_topic", topic=topic, partitions=2, config={"retention.ms": "3600000"})
    brokers.await_rest(stage.cluster, topic)
    assert ask("topics")[topic] == 2
    with pytest.raises(Refused, match=r"(?i)already.exists"):
        ask("create_topic", topic=topic, partitions=2, config={})

    ask("add_partitions", topic=topic, partitions=3)
    eventually("three partitions", lambda: ask("topics")[topic] == 3)
    brokers.await_rest(stage.cluster, topic)
    with pytest.raises(Refused, match=r"(?i)invalid.?partitions|number of partitions is invalid"):
        ask("add_partitions", topic=topic, partitions=1)

    await_config("retention.ms", "3600000")
    await_config("cleanup.policy", "delete")
    ask("alter_config", topic=topic, config={"retention.ms": "7200000"})
    await_config("retention.ms", "7200000")
    with pytest.raises(Refused, match=r"(?i)invalid"):
        ask("alter_config", topic=topic, config={"retention.ms": "soon"})

    stage.fill(topic)
    low_watermark = ask("delete_records", topic=topic, offset=4)
    assert low_watermark == (None if client == clients.KAFKAJS else 4)
    assert stage.admin.start_offsets(topic) == [4, 0, 0]

    ask("delete_topic", topic=topic)
    eventually("the topic to go", lambda: topic not in ask("topics"))


@clients.each(clients.WITH_ADMIN)
def test_the_life_of_a_group(stage, client):
    ask, topic, group = stage.driver(client), stage.topic(partitions=2), stage.group()
    written = stage.fill(topic)
    member = group.join(clients.CONFLUENT, topics=[topic])
    group.await_committed(topic, written)

    assert group.name in ask("groups")
    assert ask("describe_group", group=group.name) == {"state": "Stable", "clients": ["member-0"]}
    assert ask("group_offsets", group=group.name, topic=topic) == {"0": 10, "1": 10}
    with pytest.raises(Refused, match=r"(?i)not.?empty|non.?empty|DeleteGroupsError"):
        ask("delete_group", group=group.name)

    group.stop(member)
    empty = {"state": "Empty", "clients": []}
    eventually("an empty group", lambda: ask("describe_group", group=group.name) == empty)
    ask("delete_group", group=group.name)
    assert group.name not in ask("groups")
    assert group.offsets(topic) == {}


@clients.each(clients.WITH_OFFSET_DELETION)
def test_an_offset_is_deleted_once_nobody_subscribes(stage, client):
    ask, topic, group = stage.driver(client), stage.topic(partitions=2), stage.group()
    member = group.join(clients.CONFLUENT, topics=[topic])
    group.await_committed(topic, stage.fill(topic))
    with pytest.raises(Refused, match=r"(?i)subscribed"):
        ask("delete_offsets", group=group.name, topic=topic)

    group.stop(member)
    eventually("an empty group", lambda: not group.describe().members)
    ask("delete_offsets", group=group.name, topic=topic)
    assert group.offsets(topic) == {1: 10}


def test_kcat_lists_topics(stage):
    topic = stage.topic(partitions=3)
    assert stage.driver(clients.KCAT)("topics")[topic] == 3
