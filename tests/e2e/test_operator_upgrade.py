"""An installation of the last release is upgraded, and in the end its definitions are deleted.

The tests run in order, on a Kubernetes cluster that has nothing of ours yet.
"""

import contextlib
import dataclasses

import pytest

from harness import last_release
from harness.kubectl import Kubectl
from harness.kubernetes import CLUSTER, EXAMPLES, ExampleCluster
from harness.manifests import manifest
from harness.waiting import eventually, throughout
from harness.workload import RECORDS

ORDERS = "streamtopic/orders"


@pytest.fixture(scope="module")
def clusters(bare, old_image, client_image, tmp_path_factory):
    """The example cluster, and a small one in another namespace. Neither names an image."""
    system, chart = bare.kubectl, last_release.chart(tmp_path_factory.mktemp("released"))
    main, canary = (
        ExampleCluster(Kubectl(system.kubeconfig, f"millrace-{name}"))
        for name in ("released", "canary")
    )
    with contextlib.ExitStack() as stack:
        stack.enter_context(system.scratch_namespace())
        stack.callback(system.helm, "uninstall", "millrace", "--ignore-not-found")
        stack.callback(system, "delete", "-f", EXAMPLES.parent / "crds.yaml", "--ignore-not-found")
        dataclasses.replace(bare, image=old_image, chart=chart, defaults=()).apply()
        for cluster in (main, canary):
            stack.enter_context(cluster.kubectl.scratch_namespace())
        main.kubectl("apply", "-f", EXAMPLES / "cluster.yaml", "-f", EXAMPLES / "topic.yaml")
        small = {"replicas": 1, "coordinator": {"replicas": 1}}
        canary.kubectl.apply(manifest("StreamCluster", "events", small))
        main.start_client(client_image)
        main.kubectl.await_ready(CLUSTER, ORDERS)
        canary.kubectl.await_ready(CLUSTER)
        yield main, canary


def images(cluster) -> set[str]:
    pods = cluster.kubectl.items("pods", "millrace.dev/cluster")
    return {pod["spec"]["containers"][0]["image"] for pod in pods}


def test_clusters_roll_in_turn_under_load_and_a_failure_stops_the_rest(clusters, bare):
    main, canary = clusters
    kubectl, pods = main.kubectl, main.pod_ids()
    authority = kubectl.secret("events-listeners-ca")["ca.crt"]
    kubectl.annotate(CLUSTER, "millrace.dev/paused", "true")
    with main.workload("orders") as workload:
        workload.await_progress()
        with canary.pods_denied(f"object.spec.containers[0].image == '{bare.image}'"):
            bare.apply()
            canary.await_reason(CLUSTER, "RefusedByKubernetes")
            main.await_warning("keeps the pods of an earlier operator until it is ready")
            kubectl.annotate(CLUSTER, "millrace.dev/paused", None)
            main.await_warning("until the StreamCluster millrace-canary/events is ready")
            throughout("no pod is replaced", lambda: main.pod_ids() == pods, 5)
            workload.await_progress()

        eventually("the example's turn", lambda: main.pod_ids() != pods, 240)
        assert images(canary) == {bare.image}
        eventually("its roll to end", lambda: images(main) == {bare.image}, 240, pause_s=1)
        main.await_whole()
        kubectl.patch(CLUSTER, {"upgrade": {"finalizeAfter": "0s"}})
        eventually("the level to rise", lambda: status(main)["versions"]["formatLevel"] == 2)
        workload.await_progress()
        assert workload.finish() == RECORDS

    assert "operatorRollout" not in status(main)
    assert kubectl.secret("events-listeners-ca")["ca.crt"] == authority
    assert "ownerReferences" not in kubectl.get("secret/events-listeners-ca")["metadata"]
    main.await_warning("because spec.networkPolicy.mode is OpenToClients")
    rules = kubectl.get("networkpolicy/events-broker")["spec"]["ingress"]
    assert [port["port"] for it in rules if "from" not in it for port in it["ports"]] == [
        9092,
        9095,
    ]


def status(cluster) -> dict:
    return cluster.kubectl.get(CLUSTER)["status"]


def test_deleting_the_definitions_carries_out_no_deletion_policy(clusters):
    main, kubectl = clusters[0], clusters[0].kubectl
    kubectl.patch(ORDERS, {"deletionPolicy": "Delete"})
    kubectl.patch(CLUSTER, {"storage": {"deletionPolicy": "Delete"}})
    main.await_condition(CLUSTER, "Ready")
    kubectl("delete", "crd/streamtopics.millrace.dev", "--timeout=120s")
    with main.admin() as admin:
        assert sum(admin.end_offsets("orders")) == RECORDS

    kubectl("delete", "crd/streamclusters.millrace.dev", "--timeout=120s")
    kept = kubectl.items("persistentvolumeclaims,secrets")
    names = {it["metadata"]["name"] for it in kept if "deletionTimestamp" not in it["metadata"]}
    assert names >= {"events-listeners-ca", *(f"data-events-broker-{n}" for n in range(3))}
