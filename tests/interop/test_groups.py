"""Members come and go while records flow.

A test spends most of its time waiting for heartbeats, so a client's variants run side by side, each
in a group of its name.
"""

import pytest

from harness.waiting import eventually
from interop import clients
from interop.clients import COOPERATIVE, EAGER, UNIFORM
from interop.group import as_read


@clients.each(clients.ALL)
def test_a_member_joins_and_another_leaves(stage, client):
    topic = stage.topic()
    groups = {variant: stage.group(str(variant)) for variant in client.variants}
    flow = stage.flow(topic)
    for _ in range(2):
        for variant, group in groups.items():
            group.join(client, variant, topics=[topic])
        for group in groups.values():
            group.await_split([topic])
            eventually(f"records for the newest in {group.name}", group.live[-1].records)

    for variant, group in groups.items():
        first, second = group.live
        revoked = {each for kind, moved in first.changes() if kind == "revoked" for each in moved}
        assert revoked == second.owned() | (first.owned() if variant == EAGER else set()), variant
        found = group.describe()
        assignor = "RoundRobinAssigner" if client == clients.KAFKAJS else variant.assignor
        assert (found.protocol, found.assignor) == (variant.protocol, assignor)

    def leave() -> None:
        for group in groups.values():
            group.stop(group.live[0])
        for group in groups.values():
            group.await_split([topic])

    if client == clients.KCAT:
        # It commits, and does not print, a record that arrives just after SIGTERM.
        flow.finish()
        for group in groups.values():
            group.await_read(topic, flow.acknowledged())
        leave()
    else:
        leave()
        flow.await_progress()
        flow.finish()
    for group in groups.values():
        group.await_read(topic, flow.acknowledged())
        group.stop(*group.live)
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
    assert group.describe().protocol == "consumer"

    new = stage.topic("in-new")
    group.await_split([old, new])
    for topic in (old, new):
        group.await_read(topic, stage.fill(topic))
    assert {record.topic for record in member.records()} == {old, new}


@clients.each(clients.WITH_BOTH_PROTOCOLS)
def test_a_static_member_restarts_without_a_rebalance(stage, client):
    topic = stage.topic()
    groups = {variant: stage.group(str(variant)) for variant in (EAGER, UNIFORM)}

    def join(instance: str) -> None:
        for variant, group in groups.items():
            group.join(client, variant, topics=[topic], instance=instance)
        for group in groups.values():
            group.await_split([topic])

    join("staying")
    join("restarting")
    before = {group: (group.live[0].changes(), group.live[1].owned()) for group in groups.values()}
    for group in groups.values():
        group.stop(group.live[1])
        instances = {member["instance"] for member in group.describe().members}
        assert instances == {"staying", "restarting"}, group.name
    join("restarting")

    written = stage.fill(topic)
    for group, (changes, share) in before.items():
        group.await_read(topic, written)
        group.await_committed(topic, written)
        staying, returned = group.live
        assert staying.changes() == changes, group.name
        assert returned.changes() == [("assigned", share)], group.name


@clients.each(clients.WITH_BOTH_PROTOCOLS)
def test_a_live_group_moves_to_the_consumer_protocol_and_back(stage, client):
    # A group cannot move while its assignments carry user data, as librdkafka's sticky ones do.
    classic = EAGER if client == clients.CONFLUENT else COOPERATIVE
    topic, group = stage.topic(), stage.group()
    flow = stage.flow(topic)
    for _ in range(2):
        group.join(client, classic, topics=[topic])
    group.await_split([topic])
    assert group.describe().protocol == "classic"

    # Each step replaces the older member. One of the new kind is enough to keep the group so.
    for variant, protocol in [
        (UNIFORM, "consumer"),
        (UNIFORM, "consumer"),
        (classic, "consumer"),
        (classic, "classic"),
    ]:
        group.stop(group.live[0])
        newcomer = group.join(client, variant, topics=[topic])
        group.await_split([topic])
        eventually("the newcomer's records", newcomer.records)
        assert group.describe().protocol == protocol

    flow.finish()
    group.await_read(topic, flow.acknowledged())
    group.await_committed(topic, flow.acknowledged())
