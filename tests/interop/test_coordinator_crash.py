"""The broker that coordinates a group is killed under it."""

from harness.waiting import eventually
from interop import brokers, clients
from interop.clients import SERVER_RANGE
from interop.group import Group
from interop.stage import Stage


@clients.each(clients.ALL)
def test_no_record_is_missed_and_no_commit_lost(stage, client):
    # Nothing more is written to `still`, so no member would commit again what the crash had lost.
    still, flowing = topics = [stage.topic("still"), stage.topic("flowing")]
    written = stage.fill(still)
    flow = stage.flow(flowing)
    # The broker's two assignors differ in nothing that a crash touches.
    variants = [variant for variant in client.variants if variant != SERVER_RANGE]
    victim, groups = groups_on_one_broker(stage, len(variants))
    for group, variant in zip(groups, variants, strict=True):
        group.join(client, variant, topics=topics)
    for group in groups:
        group.await_committed(still, written)
        eventually("commits among the writes", lambda g=group: len(g.offsets(flowing)) == 4)
    before = [group.offsets(flowing) for group in groups]

    assert {group.coordinator() for group in groups} == {victim}
    stage.cluster.brokers[victim].kill()
    try:
        for group, earlier in zip(groups, before, strict=True):
            assert group.offsets(still) == {n: len(records) for n, records in written.items()}
            later = group.offsets(flowing)
            assert all(later[n] >= offset for n, offset in earlier.items()), (earlier, later)
        # The new coordinator must know the old member, to take partitions from it.
        for group, variant in zip(groups, variants, strict=True):
            group.join(client, variant, topics=topics)
        for group in groups:
            group.await_split(topics)
        flow.await_progress()
    finally:
        stage.cluster.brokers[victim].start()
        brokers.await_rest(stage.cluster)

    # By now the groups have moved a second time, back to the restarted broker.
    flow.finish()
    for group in groups:
        group.await_read(flowing, flow.acknowledged())
        group.await_read(still, written)
        group.await_committed(flowing, flow.acknowledged())
        assert [record for record in group.live[1].records() if record.topic == still] == []


def groups_on_one_broker(stage: Stage, count: int) -> tuple[int, list[Group]]:
    """So that one crash serves them all."""
    by_broker = {broker: [] for broker in brokers.EXPENDABLE}
    for attempt in range(100):
        group = stage.group(f"group-{attempt}")
        broker = group.coordinator()
        if broker in by_broker:
            by_broker[broker].append(group)
            if len(by_broker[broker]) == count:
                return broker, by_broker[broker]
    raise AssertionError(f"brokers {brokers.EXPENDABLE} coordinate too few groups")
