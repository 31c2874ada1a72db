"""The cluster's state in the Kubernetes API."""

from harness.waiting import eventually


def test_deltas_fold_into_a_snapshot_that_new_coordinators_load(cluster, admin):
    def stored() -> set[str]:
        return {found["metadata"]["name"] for found in cluster.kubectl.items("streamstates")}

    admin.create_topic("witness", 1)
    witness_id = admin.topic_id("witness")
    snapshots = [cluster.head().get("chunks", [])]
    for n in range(200):
        admin.create_topic(f"passing-{n}", 100)
        admin.delete_topic(f"passing-{n}")
        if (chunks := cluster.head().get("chunks", [])) != snapshots[-1]:
            snapshots.append(chunks)
        if len(snapshots) == 3:
            break
    assert len(snapshots) == 3, "the deltas were not folded twice"
    assert stored() >= set(snapshots[-1])
    eventually("the replaced chunks to be collected", lambda: not stored() & set(snapshots[-2]))

    before, topics = cluster.head(), layout(admin)
    cluster.force_delete(*cluster.pods("coordinator"))
    eventually("a later term", lambda: cluster.head()["term"] > before["term"], 120)
    cluster.await_whole()
    assert cluster.head()["sequence"] > before["sequence"]

    # Only the snapshot tells the new coordinator of this topic, and brokers follow what it decides.
    admin.create_topic("afterwards", 1)
    assert admin.topic_id("witness") == witness_id
    admin.delete_topic("afterwards")
    assert layout(admin) == topics
    admin.delete_topic("witness")
    assert "witness" not in admin.topics()


def layout(admin) -> dict[str, list[list[int]]]:
    return {name: [p.replicas for p in partitions] for name, partitions in admin.topics().items()}
