"""Members come and go while records flow."""

import pytest

from harness.waiting import eventually
from interop import clients
from interop.clients import COOPERATIVE, EAGER, UNIFORM
from interop.group import as_read

EVERY_VARIANT = [(client, variant) for client in clients.ALL for variant in client.variants]


@pytest.mark.parametrize(("client", "variant"), EVERY_VARIANT, ids=str)
def test_a_member_joins_and_another_leaves(stage, client, variant):
    topic, group = stage.topic(), stage.group()
    flow = stage.flow(topic)
    first = group.join(client, variant, topics=[topic])
    group.await_split([topic])
    eventually("the first member's records", first.records)

    second = group.join(client, variant, topics=[topic])
    group.await_split([topic])
    revoked = {each for kind, moved in first.changes() if kind == "revoked" for each in moved}
    assert revoked == second.owned() | (first.owned() if variant == EAGER else set())
    assert group.protocol() == variant.protocol
    if client != clients.KAFKAJS:
        assert group.describe().partition_assignor == variant.assignor
    eventually("the second member's records", second.records)

    group.stop(first)
    group.await_split([topic])
    flow.await_progress()
    flow.finish()
    group.await_read(topic, flow.acknowledged())
    group.stop(second)
    group.await_committed(topic, flow.acknowledged())


@clients.each(clients.ALL)
def test_a_member_starts_at_the_committed_offsets(stage, client):
    topic, group = stage.topic(), stage.group()
    written = stage.fill(topic)
    group.commit(topic, {0: 3, 1: 9, 2: 10})
    group.join(client, topics=[topic])
    group.await_read(topic, {0: written[0][3:], 1: written[1][9:], 3: written[3]})


@pytest.mark.parametrize("variant", [EAGER, UNIFORM], ids=str)
def test_two_groups_each_get_every_record(stage, variant):
    topic = stage.topic()
    groups = {size: stage.group(f"of-{size}") for size in (2, 4)}
    for size, group in groups.items():
        for _ in range(size):
            group.join(clients.CONFLUENT, variant, topics=[topic])
    for group in groups.values():
        group.await_split([topic])

    written = stage.fill(topic, each=100)
    for size, group in groups.items():
        group.await_read(topic, written)
        for member in group.live:
            share = {partition: written[partition] for _, partition in member.owned()}
            assert len(share) == 4 // size
            assert sorted(member.records()) == sorted(as_read(topic, share))


@clients.each(clients.WITH_BOTH_PROTOCOLS)
def test_a_pattern_finds_old_and_new_topics(stage, client):
    old, other, group = stage.topic("in-old"), stage.topic("out"), stage.group()
    stage.fill(other)
    member = group.join(client, UNIFORM, pattern=f"^{stage.name('in')}-.*")
    group.await_split([old])
    assert group.protocol() == "consumer"

    new = stage.topic("in-new")
    group.await_split([old, new])
    for topic in (old, new):
        group.await_read(topic, stage.fill(topic))
    assert {record.topic for record in member.records()} == {old, new}


@pytest.mark.parametrize("variant", [EAGER, UNIFORM], ids=str)
@clients.each(clients.WITH_BOTH_PROTOCOLS)
def test_a_static_member_restarts_without_a_rebalance(stage, client, variant):
    topic, group = stage.topic(), stage.group()
    staying = group.join(client, variant, topics=[topic], instance="staying")
    group.await_split([topic])
    leaving = group.join(client, variant, topics=[topic], instance="restarting")
    group.await_split([topic])
    changes, share = staying.changes(), leaving.owned()

    group.stop(leaving)
    instances = {member.group_instance_id for member in group.describe().members}
    assert instances == {"staying", "restarting"}
    returned = group.join(client, variant, topics=[topic], instance="restarting")
    group.await_split([topic])
    written = stage.fill(topic)
    group.await_read(topic, written)
    group.await_committed(topic, written)
    assert returned.changes() == [("assigned", share)]
    assert staying.changes() == changes


@clients.each(clients.WITH_BOTH_PROTOCOLS)
def test_a_live_group_moves_to_the_consumer_protocol_and_back(stage, client):
    topic, group = stage.topic(), stage.group()
    flow = stage.flow(topic)
    for _ in range(2):
        group.join(client, COOPERATIVE, topics=[topic])
    group.await_split([topic])
    assert group.protocol() == "classic"

    # Each step replaces the older member. One of the new kind is enough to keep the group so.
    for variant, protocol in [
        (UNIFORM, "consumer"),
        (UNIFORM, "consumer"),
        (COOPERATIVE, "consumer"),
        (COOPERATIVE, "classic"),
    ]:
        group.stop(group.live[0])
        newcomer = group.join(client, variant, topics=[topic])
        group.await_split([topic])
        eventually("the newcomer's records", newcomer.records)
        assert group.protocol() == protocol

    flow.finish()
    group.await_read(topic, flow.acknowledged())
    group.await_committed(topic, flow.acknowledged())
