"""The life of the sample overlay, as Argo CD and Flux would lead it. The tests run in order."""

import json

import pytest
import yaml
from lupa.lua51 import LuaRuntime

from harness import paths
from harness.kubectl import Kubectl
from harness.kubernetes import CLUSTER, OUR_KINDS, ExampleCluster, stream_topic
from harness.waiting import eventually

GITOPS = paths.ROOT / "deploy" / "gitops"
ORDERS = "streamtopic/orders"
CLAIM = "persistentvolumeclaim/data-events-broker-0"
TRACKING = {
    "labels": {
        "app.kubernetes.io/instance": "tracked",
        "kustomize.toolkit.fluxcd.io/name": "tracked",
    },
    "annotations": {"argocd.argoproj.io/tracking-id": "tracked"},
}


@pytest.fixture(scope="module")
def staging(operator):
    kubectl = Kubectl(operator.kubeconfig, "events-staging")
    yield ExampleCluster(kubectl)
    kubectl.delete_namespace()


def manifests(kubectl) -> dict[str, dict]:
    *_, flux = yaml.safe_load_all((GITOPS / "flux.yaml").read_text())
    found = list(yaml.safe_load_all(kubectl("kustomize", paths.ROOT / flux["spec"]["path"])))
    for manifest in found:
        for kind, entries in TRACKING.items():
            manifest["metadata"].setdefault(kind, {}).update(entries)
    return {manifest["kind"]: manifest for manifest in found}


def argo_health(resource: dict) -> str:
    scripts = yaml.safe_load((GITOPS / "argocd-health.yaml").read_text())["data"]
    lua = LuaRuntime()
    lua.globals().obj = lua.table_from(resource, recursive=True)
    key = f"resource.customizations.health.millrace.dev_{resource['kind']}"
    return lua.execute(scripts[key]).status


def test_the_worst_order_converges_and_a_second_apply_writes_nothing(staging):
    kubectl, found = staging.kubectl, manifests(staging.kubectl)
    items = [found[kind] for kind in ("StreamTopic", "StreamCluster", "Namespace")]
    everything = {"apiVersion": "v1", "kind": "List", "items": items}
    # Kubernetes rejects an object that precedes its namespace, and both tools then retry.
    eventually("all to be accepted", lambda: kubectl.apply(everything) is None)
    kubectl.await_ready(CLUSTER, ORDERS)
    assert [argo_health(kubectl.get(it)) for it in (CLUSTER, ORDERS)] == ["Healthy"] * 2

    before = kubectl.versions("streamclusters,streamtopics,statefulsets,deployments")
    kubectl.apply(everything)
    assert kubectl.versions("streamclusters,streamtopics,statefulsets,deployments") == before

    children = [it for it in kubectl.items(f"{OUR_KINDS},pods") if it["kind"] not in found]
    assert "PersistentVolumeClaim" in {it["kind"] for it in children}
    assert [it["metadata"]["name"] for it in children if "tracked" in json.dumps(it)] == []


def test_without_the_operator_nothing_new_or_edited_reads_as_healthy(staging, release, tmp_path):
    """Helm 4 waits by the kstatus library, as Flux does."""
    kubectl = staging.kubectl
    (tmp_path / "templates").mkdir()
    (tmp_path / "Chart.yaml").write_text("{apiVersion: v2, name: topics, version: 1.0.0}")

    def helm_wait(timeout: str, **topics: int) -> None:
        documents = [stream_topic(name, partitions=count) for name, count in topics.items()]
        (tmp_path / "templates" / "topics.yaml").write_text(yaml.dump_all(documents))
        kubectl.helm("upgrade", "--install", "topics", tmp_path, "--wait", f"--timeout={timeout}")

    helm_wait("60s", edited=1)
    with release.changed("replicas=0"):
        helm_wait("60s", edited=1)
        for topics in ({"edited": 1, "new": 1}, {"edited": 2}):
            with pytest.raises(AssertionError, match="InProgress"):
                helm_wait("2s", **topics)
        kubectl.patch(CLUSTER, {"config": {"num.partitions": 2}})
        for resource in ("streamtopic/new", "streamtopic/edited", CLUSTER):
            assert argo_health(kubectl.get(resource)) == "Progressing"
    helm_wait("60s", edited=2, new=1)


@pytest.mark.usefixtures("rig")
def test_volumes_grow_and_never_shrink(staging):
    """The test stands in for a storage driver."""
    kubectl = staging.kubectl
    storage_class = f"storageclass/{kubectl.get(CLAIM)['spec']['storageClassName']}"
    kubectl.patch(CLUSTER, {"storage": {"size": "2Gi"}})
    assert "allowVolumeExpansion" in staging.await_condition(CLUSTER, "Stalled")
    assert argo_health(kubectl.get(CLUSTER)) == "Degraded"

    def merge(resource: str, patch: dict, *flags: str) -> None:
        kubectl("patch", resource, "--type=merge", f"--patch={json.dumps(patch)}", *flags)

    merge(storage_class, {"allowVolumeExpansion": True})
    try:
        kubectl.patch(CLUSTER, {"storage": {"size": "3Gi"}})
        staging.await_reason(CLUSTER, "ResizingVolumes")
        assert kubectl.get(CLAIM)["spec"]["resources"]["requests"]["storage"] == "3Gi"
        # Somebody asks for more meanwhile.
        kubectl.patch(CLAIM, {"resources": {"requests": {"storage": "5Gi"}}})
    finally:
        merge(storage_class, {"allowVolumeExpansion": None})
    merge(CLAIM, {"status": {"capacity": {"storage": "5Gi"}}}, "--subresource=status")
    staging.await_condition(CLUSTER, "Ready")

    kubectl.patch(CLUSTER, {"storage": {"size": "2Gi"}})
    assert "back to 3Gi" in staging.await_condition(CLUSTER, "Stalled")
    kubectl.patch(CLUSTER, {"storage": {"size": "3Gi"}})
    staging.await_condition(CLUSTER, "Ready")


def test_a_namespace_with_100_topics_and_dead_brokers_goes_within_a_minute(staging):
    kubectl = staging.kubectl
    staging.declare_topics("doomed", 100, deletionPolicy="Delete")
    staging.await_topics("doomed", 100)
    kubectl.annotate(CLUSTER, "millrace.dev/paused", "true")
    staging.await_reason(CLUSTER, "Paused")
    assert argo_health(kubectl.get(CLUSTER)) == "Suspended"
    kubectl("set", "image", "pods", "--all", "*=localhost/absent:0")

    def are_dead() -> bool:
        pods = kubectl.items("pods")
        return not any(it["ready"] for pod in pods for it in pod["status"]["containerStatuses"])

    eventually("the broker and the coordinator to be dead", are_dead, 120)
    kubectl("delete", "namespace", kubectl.namespace, "--timeout=60s")
