"""Kafka's reassignment tool, with KIP-73's throttle."""

import json

from harness import backlog
from harness.backlog import MIB
from harness.waiting import eventually
from harness.workload import Workload

REASSIGN = "org.apache.kafka.tools.reassign.ReassignPartitionsCommand"


def plan(folder, replicas: dict[str, list[int]]) -> str:
    """For each topic's first partition."""
    partitions = [{"topic": t, "partition": 0, "replicas": ids} for t, ids in replicas.items()]
    (folder / "plan.json").write_text(json.dumps({"version": 1, "partitions": partitions}))
    return f"--reassignment-json-file {folder / 'plan.json'}"


def test_a_throttled_move_holds_its_rate_and_ends(stage, tool, tmp_path):
    topic, admin = stage.name("old"), stage.admin
    admin.create_topic_on(topic, [[0]])
    backlog.fill(stage.bootstrap, topic, 1, 20)
    topic_id, file = admin.topic_id(topic), plan(tmp_path, {topic: [2, 1]})

    tool(REASSIGN, f"--execute {file} --throttle {2 * MIB}")
    backlog.verify_rate(
        lambda: sum(stage.cluster.stored_bytes(n, topic_id) for n in (1, 2)), 2 * MIB
    )
    eventually("the move to end", lambda: admin.partitions(topic)[0].replicas == [2, 1])
    assert admin.config(topic)["follower.replication.throttled.replicas"]
    assert f"Reassignment of partition {topic}-0 is completed" in tool(REASSIGN, f"--verify {file}")
    assert not admin.config(topic)["follower.replication.throttled.replicas"]
    assert admin.end_offsets(topic) == [20 * 64]
    stage.cluster.verify_replicas(topic)
    eventually("the old copy to go", lambda: not stage.cluster.stored_bytes(0, topic_id))


def test_a_move_that_stands_still_delays_no_write_and_can_be_cancelled(stage, tool, tmp_path):
    topic, admin = stage.name("live"), stage.admin
    admin.create_topic_on(topic, [[0, 1]])
    file = plan(tmp_path, {topic: [2, 1]})
    with Workload(stage.bootstrap, topic) as workload:
        eventually("a backlog", lambda: workload.await_progress() > 20_000)
        tool(REASSIGN, f"--execute {file} --throttle 1")
        assert f"{topic}-0: replicas: 2,1,0. adding: 2. removing: 0." in tool(REASSIGN, "--list")
        workload.finish()
        assert (admin.partitions(topic)[0].in_sync, workload.passing_errors()) == ({0, 1}, [])

        assert "Successfully cancelled" in tool(REASSIGN, f"--cancel {file}")
        assert admin.partitions(topic)[0].replicas == [0, 1]
        workload.verify_stored()
