"""Slips in the manifest of a secured cluster of one broker. The tests run in order.

This process is the client, outside the pod network. It keeps the CA that it was first given.
"""

import copy

import pytest

from harness.admin import Admin
from harness.kubectl import Kubectl
from harness.manifests import manifest
from harness.shared_cluster import SHARED, Namespace, acl, expired, self_signed
from harness.waiting import eventually
from harness.workload import Workload

NAMESPACE, LEDGER = "millrace-slips", "streamtopic/ledger"
WRITES = 5000
GUARDED = {"tls": {}, "authentication": {"type": "Scram"}}
INTERNAL_ONLY = {"example.com/internal": "true"}
SPEC = {
    "replicas": 1,
    "coordinator": {"replicas": 1},
    "listeners": [
        {"name": "inside", "port": 9092, **GUARDED},
        {"name": "outside", "port": 9096, "type": "NodePort", **GUARDED}
        | {"serviceAnnotations": INTERNAL_ONLY},
    ],
    "networkPolicy": {"mode": "ClosedToClients", "clients": [{"ipBlock": {"cidr": "0.0.0.0/0"}}]},
}


def without(*path: str | int) -> dict:
    spec = parent = copy.deepcopy(SPEC)
    for step in path[:-1]:
        parent = parent[step]
    del parent[path[-1]]
    return spec


class Space(Namespace):
    def apply_cluster(self, spec: dict, name: str = "shared") -> None:
        self.kubectl.apply(manifest("StreamCluster", name, spec))

    def apply_all(self) -> None:
        self.apply_cluster(SPEC)
        self.declare("Topic", "ledger", partitions=3)
        self.declare("User", "clerk", acls=[acl(kind, "*", "All") for kind in ("Topic", "Group")])

    def delete_cluster(self) -> None:
        self.kubectl("delete", SHARED, "--wait=false")
        self.await_pods_gone()

    def await_pods_gone(self) -> None:
        eventually(
            "the workloads to go", lambda: not self.kubectl.items("statefulsets,deployments")
        )
        self.kubectl.delete_pods()
        eventually("the rest to go", lambda: not self.kubectl.items("streamclusters,streamstates"))

    def workload_of(self, topic: str) -> Workload:
        self.topic(topic)
        client = self.client("clerk", "inside")
        return Workload(client.bootstrap, topic, WRITES, security=client.settings)

    def exposure(self) -> dict:
        """What decides who gets in: the brokers' flags, the Services and the policy."""
        kubectl = self.kubectl
        (container,) = kubectl.get("pod/shared-broker-0")["spec"]["containers"]
        services = {
            it["metadata"]["name"]: (it["metadata"].get("annotations"), it["spec"]["type"])
            for it in kubectl.items("services")
        }
        policy = kubectl.get("networkpolicy/shared-broker")["spec"]
        return {"flags": container["args"], "services": services, "policy": policy}


@pytest.fixture(scope="module")
def space(operator, rig, tmp_path_factory):
    kubectl = Kubectl(operator.kubeconfig, NAMESPACE)
    space = Space(kubectl, tmp_path_factory.mktemp("slips"), home=NAMESPACE)
    with kubectl.scratch_namespace():
        kubectl("wait", "--for=condition=Established", "crd/streamusers.millrace.dev")
        space.apply_all()
        kubectl.await_ready(SHARED, LEDGER, "streamuser/clerk")
        yield space


def test_no_omission_opens_anything(space):
    before, pods = space.exposure(), space.pod_ids()
    assert before["services"]["shared-outside-0"] == (INTERNAL_ONLY, "NodePort")
    with space.workload_of("omissions") as workload:
        for path, how in [
            (["listeners"], "authentication.type is None"),
            (["listeners", 0, "authentication"], "authentication.type to None"),
            (["listeners", 1, "tls"], "millrace.dev/confirm"),
            (["listeners", 1, "serviceAnnotations"], "millrace.dev/confirm"),
            (["networkPolicy", "mode"], "mode to Auto"),
        ]:
            space.apply_cluster(without(*path))
            assert how in space.await_reason(SHARED, "ChangeNotConfirmed")
            assert (space.exposure(), space.pod_ids()) == (before, pods)
            space.await_condition("streamuser/clerk", "Ready")
        assert workload.finish() == WRITES


def test_a_denial_does_not_turn_into_a_grant(space):
    everything, ledger = acl("Topic", "*", "Write"), acl("Topic", "ledger", "Write")
    user = space.user("intern", acls=[everything, ledger | {"effect": "Deny"}])
    client = space.client("intern", "inside")
    space.declare("User", "intern", acls=[everything, ledger])
    message = space.await_reason(user, "ChangeNotConfirmed")
    assert client.write("ledger") == "TOPIC_AUTHORIZATION_FAILED"
    space.confirm(user, message)
    space.await_condition(user, "Ready")
    assert client.write("ledger") == "ok"


def test_a_confirmation_lets_one_change_through(space):
    bare = without("listeners", 1, "serviceAnnotations")

    def annotations() -> dict | None:
        return space.exposure()["services"]["shared-outside-0"][0]

    space.apply_cluster(bare)
    space.confirm(SHARED, space.await_reason(SHARED, "ChangeNotConfirmed"))
    space.await_condition(SHARED, "Ready")
    assert annotations() is None
    space.apply_cluster(SPEC)
    space.await_condition(SHARED, "Ready")
    space.apply_cluster(bare)
    space.await_reason(SHARED, "ChangeNotConfirmed")
    assert annotations() == INTERNAL_ONLY


def test_deleting_and_reapplying_opens_nothing_and_keeps_the_ca(space):
    before = space.exposure()
    with space.workload_of("reapplied") as workload:
        workload.await_progress()
        space.delete_cluster()
        space.apply_cluster(without("listeners"))
        space.await_reason(SHARED, "ChangeNotConfirmed")
        workload.await_progress()
        assert space.exposure() == before
        assert workload.finish() == WRITES


def test_the_volumes_outlive_their_namespace_and_remember_who_may_reach_them(space):
    kubectl, before = space.kubectl, space.exposure()
    cluster_id = space.status()["clusterId"]
    with space.workload_of("survivor") as workload:
        workload.finish()
    kubectl("delete", "namespace", NAMESPACE, "--wait=false")
    space.await_pods_gone()
    kubectl("wait", "--for=delete", f"namespace/{NAMESPACE}", "--timeout=120s")
    eventually(
        "a release", lambda: [it["status"]["phase"] for it in kubectl.volumes()] == ["Released"]
    )

    kubectl.create_namespace()
    space.apply_cluster(without("listeners"))
    (volume,) = (it["metadata"]["name"] for it in kubectl.volumes())
    assert volume in space.await_reason(SHARED, "ChangeNotConfirmed")
    assert kubectl.items("pods,persistentvolumeclaims") == []
    kubectl.patch(f"persistentvolume/{volume}", {"claimRef": {"uid": None}})

    def has_its_listeners() -> bool:
        assert {it["name"] for it in space.status()["listeners"]} == {"inside", "outside"}
        return space.exposure() == before

    eventually(
        "the stored listeners", lambda: "listeners" in space.status() and has_its_listeners(), 180
    )
    assert "spec.listeners" in space.await_reason(SHARED, "ChangeNotConfirmed")
    space.apply_all()
    kubectl.await_ready(SHARED, LEDGER, "streamuser/clerk")
    assert space.status()["clusterId"] == cluster_id
    client = space.client("clerk", "inside")
    assert sum(Admin(client.bootstrap, client.settings).end_offsets("survivor")) == WRITES


def test_an_expired_certificate_shows_in_every_status(space, tmp_path):
    kubectl = space.kubectl
    good = self_signed(f"DNS:*.{NAMESPACE}.svc", tmp_path)
    kubectl.put_secret("own", good)
    spec = copy.deepcopy(SPEC)
    spec["listeners"][0]["tls"] = {"certificateSecretRef": {"name": "own"}}
    space.apply_cluster(spec)
    space.await_condition(SHARED, "Ready")

    def renew(files: dict[str, str], label: str) -> None:
        kubectl.put_secret("own", files)
        # This makes the kubelet refresh the pod's files.
        kubectl.annotate("pod/shared-broker-0", label, "1")

    renew(good | expired(good, good, tmp_path), "expired")
    for resource in (SHARED, LEDGER):
        assert 'listener "inside" has expired' in space.await_reason(resource, "CertificateExpired")
    renew(good, "renewed")
    for resource in (SHARED, LEDGER):
        space.await_condition(resource, "Ready")


def test_a_renamed_cluster_keeps_its_claims_and_the_new_one_says_where_they_are(space):
    kubectl = space.kubectl
    kubectl.patch(SHARED, {"storage": {"deletionPolicy": "Delete"}})
    space.await_condition(SHARED, "Ready")
    claim = kubectl.get("persistentvolumeclaim/data-shared-broker-0")
    volume = f"persistentvolume/{claim['spec']['volumeName']}"
    assert kubectl.get(volume)["spec"]["persistentVolumeReclaimPolicy"] == "Delete"
    kubectl("delete", SHARED, "--wait=false")
    assert "will be deleted at" in space.await_reason(SHARED, "Deleting")
    space.apply_cluster({"replicas": 1, "coordinator": {"replicas": 1}}, "renamed")
    kubectl("wait", "--for=delete", SHARED, "--timeout=60s")

    def warnings() -> str:
        return "".join(kubectl.get("streamcluster/renamed")["status"].get("warnings", []))

    eventually("a warning", lambda: 'deleted StreamCluster "shared"' in warnings(), 120)
    for kept in ("persistentvolumeclaim/data-shared-broker-0", "secret/shared-listeners-ca"):
        assert "deletionTimestamp" not in kubectl.get(kept)["metadata"]
    assert kubectl.get(volume)["spec"]["persistentVolumeReclaimPolicy"] == "Retain"
    kubectl("delete", "streamcluster/renamed")
    space.await_pods_gone()


def test_a_cluster_and_its_topics_say_that_they_came_back_empty(space):
    kubectl = space.kubectl
    kubectl.free_volumes()
    kubectl("delete", "persistentvolumeclaim/data-shared-broker-0")
    space.apply_cluster(SPEC | {"storage": {"deletionPolicy": "Delete"}})
    for resource in (SHARED, LEDGER):
        message = space.await_reason(resource, "DataLost")
        assert "earlier records are gone" in message
        space.confirm(resource, message)
        space.await_condition(resource, "Ready")

    kubectl("delete", SHARED, "--wait=false")
    space.await_pods_gone()
    ours = ("persistentvolumeclaims,secrets", "millrace.dev/cluster=shared")
    eventually("the claim and the CAs to go", lambda: not kubectl.items(*ours))
