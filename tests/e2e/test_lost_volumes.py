"""A volume is destroyed among 100,000 writes, and `spec.recovery` ends the waits that follow."""

import contextlib
import json
from collections.abc import Iterator

from harness.kubernetes import CLUSTER
from harness.waiting import eventually
from harness.workload import RECORDS


@contextlib.contextmanager
def volume_destroyed(cluster, broker: int) -> Iterator[None]:
    """The broker stays away until the end, and then gets an empty volume."""
    claim = f"persistentvolumeclaim/data-events-broker-{broker}"

    def hold(finalizers: list[str] | None) -> None:
        patch = {"metadata": {"finalizers": finalizers}}
        cluster.kubectl("patch", claim, "--type=merge", "--patch", json.dumps(patch))

    # No pod starts on a claim that is being deleted.
    hold(["millrace.dev/test"])
    try:
        cluster.kubectl("delete", claim, "--wait=false")
        cluster.force_delete(f"events-broker-{broker}")
        yield
    finally:
        hold(None)


def await_advice(cluster, field: str, saying: str) -> dict:
    """`status.recovery`, once it has only this field and the `Ready` message agrees."""

    def advice() -> dict:
        status = cluster.kubectl.get(CLUSTER)["status"]
        (ready,) = (c for c in status["conditions"] if c["type"] == "Ready")
        assert list(status.get("recovery", {})) == [field], status
        assert saying in ready["message"], status
        assert field in ready["message"], status
        return status["recovery"]

    return eventually(f"status.recovery.{field}", advice, 180)


def test_an_empty_volume_leads_only_once_refilled_or_on_an_override(cluster, admin):
    cluster.kubectl.await_ready(cluster.declare_topic("ledger", partitions=6))
    admin.create_topic("single", 1, 1)
    victim = admin.await_in_sync("single")[0].leader
    with cluster.workload("single", 100) as workload:
        workload.finish()

    def leads() -> bool:
        return victim in {partition.leader for partition in admin.await_in_sync("ledger", 180)}

    eventually("the victim to lead", leads)
    with cluster.workload("ledger") as workload:
        workload.await_progress()
        with volume_destroyed(cluster, victim):
            await_advice(cluster, "lostVolumes", f"(broker {victim})")
            workload.await_progress()
        # If the broker had led any sooner, the earlier records would now be missing.
        eventually("it to be refilled, and lead again", leads, 180)
        workload.await_progress()
        assert workload.finish() == RECORDS

    advice = await_advice(cluster, "acceptDataLoss", '"single"')
    assert admin.partitions("single")[0].leader == -1
    cluster.await_condition(CLUSTER, "Stalled")
    cluster.kubectl.patch(CLUSTER, {"recovery": advice})
    message = cluster.await_reason(CLUSTER, "LossNotAcknowledged")
    assert "offsets 0 to 99 are lost" in cluster.await_warning('"single" lost data')
    assert admin.end_offsets("single") == [0]
    assert "recovery" not in cluster.kubectl.get(CLUSTER)["status"]
    admin.delete_topic("single")
    acknowledge_after_a_new_term(cluster, message)


def acknowledge_after_a_new_term(cluster, message: str) -> None:
    kubectl = cluster.kubectl

    def certain_losses() -> list[dict]:
        losses = kubectl.get(CLUSTER)["status"].get("losses", [])
        return [loss for loss in losses if loss["certain"]]

    (loss,) = certain_losses()
    (lost,) = loss["ranges"]
    assert (lost["topic"], lost["firstOffset"], lost["lastOffset"]) == ("single", 0, 99)
    assert f"add {loss['id']} to spec.recovery.acknowledgedLosses" in message

    # The warning comes from the coordinator, so a new one must have read the loss from its store.
    active = cluster.active_coordinator()
    kubectl("delete", "pod", active)
    eventually("another coordinator", lambda: cluster.active_coordinator() != active)
    cluster.await_warning('"single" lost data')
    assert certain_losses() == [loss]
    events = [event for event in kubectl.items("events") if event["reason"] == "RecordsLost"]
    assert [event["message"].partition(":")[0] for event in events] == [loss["id"]]

    kubectl.patch(CLUSTER, {"recovery": {"acknowledgedLosses": [loss["id"]]}})
    cluster.await_condition(CLUSTER, "Ready")
    assert certain_losses() == []
    assert '"single" lost data' not in str(kubectl.get(CLUSTER)["status"])


def test_an_empty_store_is_rebuilt_without_a_volume_that_is_declared_lost(cluster, admin):
    admin.create_topic("journal", 6)
    cluster_id = admin.cluster_id()
    with cluster.workload("journal") as workload:
        workload.await_progress()
        with volume_destroyed(cluster, 1):
            eventually("broker 1 to be missed", lambda: admin.brokers() == {0, 2})
            cluster.kubectl("delete", "streamstates", "--all")
            advice = await_advice(cluster, "lostVolumes", "needs brokers [1]")
            cluster.kubectl.patch(CLUSTER, {"recovery": advice})
            cluster.await_warning(f"{advice['lostVolumes'][0]} was declared lost")
            admin.create_topic("without-broker-1", 1)
            workload.await_progress()
        admin.await_in_sync("journal", 180)
        workload.await_progress()
        assert workload.finish() == RECORDS
    # The override stays in the spec, through all the tests that follow.
    assert cluster.kubectl.get(CLUSTER)["status"]["clusterId"] == cluster_id
