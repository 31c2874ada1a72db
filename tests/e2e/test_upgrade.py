"""The life of a small cluster that starts on the last release. The tests run in order."""

import contextlib

import pytest

from harness.clocks import DAY_S, Clock
from harness.kubectl import Kubectl
from harness.kubernetes import CLUSTER, ExampleCluster
from harness.manifests import manifest
from harness.millrace import command_line
from harness.process import Process
from harness.waiting import eventually, throughout

NAMESPACE = "millrace-upgrade"
OLD_RELEASE = "0.1.0"
NEW_SETTING = "log.scrub.bytes.per.second"
BROKER = "events-broker-0"


@pytest.fixture(scope="module")
def small(operator, old_image):
    kubectl = Kubectl(operator.kubeconfig, NAMESPACE)
    with kubectl.scratch_namespace():
        kubectl("wait", "--for=condition=Established", "crd/streamclusters.millrace.dev")
        declare(kubectl, old_image)
        kubectl.await_ready(CLUSTER)
        millrace(kubectl, "topic", "create", "kept")
        millrace(kubectl, "produce", "kept", stdin="first\n")
        yield ExampleCluster(kubectl)


def declare(kubectl, image: str) -> None:
    spec = {"replicas": 1, "coordinator": {"replicas": 1}, "image": image}
    kubectl.apply(manifest("StreamCluster", "events", spec))


def millrace(kubectl, *words: str, stdin: str = "") -> str:
    return kubectl("exec", "--stdin", BROKER, "--", "millrace", *words, stdin=stdin)


def records(cluster) -> list[str]:
    return millrace(cluster.kubectl, "consume", "kept", "--until=end").split()


def versions(cluster) -> dict:
    return cluster.kubectl.get(CLUSTER)["status"]["versions"]


def roll(cluster, image: str, **spec) -> None:
    """Changes the image, and checks that the broker outlasts the last coordinator of before."""
    kubectl = cluster.kubectl
    before = kubectl.get(f"pod/{BROKER}")["metadata"]["uid"]

    def pods_once_the_broker_stops() -> dict | None:
        pods = {pod["metadata"]["name"]: pod for pod in kubectl.items("pods")}
        broker = pods.get(BROKER, {}).get("metadata", {})
        return pods if broker.get("uid") != before or "deletionTimestamp" in broker else None

    kubectl.patch(CLUSTER, {"image": image, **spec})
    pods = eventually("the broker to restart", pods_once_the_broker_stops, 180)
    coordinators = [pod for name, pod in pods.items() if name.startswith("events-coordinator")]
    running = [pod for pod in coordinators if pod["status"]["phase"] == "Running"]
    assert [pod["spec"]["containers"][0]["image"] for pod in running] == [image]
    cluster.await_condition(CLUSTER, "Ready")


def test_an_upgrade_is_rolled_back_although_the_same_edit_ends_the_delay(small, release, old_image):
    assert versions(small) == {
        "coordinators": [OLD_RELEASE],
        "formatLevel": 1,
        "rollbackPossible": False,
    }
    # The old coordinator would reject this setting, and so the whole edit.
    roll(small, release.image, config={NEW_SETTING: 1_000_000})
    eventually("the delay to run", lambda: "finalizeAt" in versions(small))
    pending = versions(small)
    assert (pending["formatLevel"], pending["rollbackPossible"]) == (1, True)
    assert pending["waitingSettings"] == [NEW_SETTING]
    small.await_warning(f"{NEW_SETTING} waits for format level 2")

    roll(small, old_image, upgrade={"finalizeAfter": "0s"})
    assert (versions(small)["coordinators"], versions(small)["formatLevel"]) == ([OLD_RELEASE], 1)
    assert records(small) == ["first"]


def test_a_second_upgrade_is_finalized_after_the_delay(small, release):
    roll(small, release.image, upgrade={"finalizeAfter": "2s"})
    eventually("the level to rise", lambda: versions(small)["formatLevel"] == 2)
    final = versions(small)
    assert final.keys() == {"coordinators", "brokers", "formatLevel", "rollbackPossible"}
    assert not final["rollbackPossible"]
    assert final["brokers"] == final["coordinators"] != [OLD_RELEASE]


def test_an_image_that_is_too_old_restarts_nothing(small, release, old_image):
    kubectl, before = small.kubectl, small.pod_ids()
    kubectl.patch(CLUSTER, {"image": old_image, "config": {"num.partitions": 4}})
    message = small.await_reason(CLUSTER, "ImageTooOld")
    assert f"{old_image} is too old" in message
    assert small.await_condition(CLUSTER, "Stalled")
    for workload in kubectl.items("statefulsets,deployments"):
        assert workload["spec"]["template"]["spec"]["containers"][0]["image"] == release.image

    # The rest of the spec is in effect.
    millrace(kubectl, "topic", "create", "later")
    assert '"partitions":5' in millrace(kubectl, "cluster", "status", "--output=json")

    kubectl.patch(CLUSTER, {"image": release.image})
    small.await_condition(CLUSTER, "Ready")
    eventually("the check's pod to go, and no other", lambda: small.pod_ids() == before)


def test_an_operator_whose_clock_is_ahead_drops_no_authority(small, release, tmp_path):
    kubectl, clock = small.kubectl, Clock(tmp_path / "clock")
    clock.shift(40 * DAY_S)
    flags = {"namespace": NAMESPACE, "image": release.image}
    command = [
        *clock.prefix(),
        f"KUBECONFIG={kubectl.kubeconfig}",
        *command_line("operator", flags),
    ]

    def rotation() -> str:
        return kubectl.get(CLUSTER)["status"]["certificates"].get("clientsRotation", "")

    # The next step is due in 30 days, and drops the key of the CA that clients trust now.
    kubectl.annotate(CLUSTER, "millrace.dev/rotate-clients-ca", "once")
    eventually("the overlap to begin", lambda: "signs from" in rotation(), 180)
    before = kubectl.versions("secrets")
    with (
        release.changed("replicas=0"),
        contextlib.closing(Process(command, tmp_path / "operator.log")) as operator,
    ):
        operator.start()
        kubectl.patch(CLUSTER, {"config": {"num.partitions": 1}})

        def has_seen_the_edit() -> bool:
            found = kubectl.get(CLUSTER)
            return found["status"]["observedGeneration"] == found["metadata"]["generation"]

        operator.wait_until("a pass", has_seen_the_edit, 120)
        throughout("no certificate changes", lambda: kubectl.versions("secrets") == before, 2)
        small.await_warning("the clocks of the operator")


def test_an_old_image_on_kept_volumes_says_why_it_does_not_start(small, release, old_image):
    kubectl = small.kubectl
    kubectl("delete", CLUSTER, "--timeout=120s")
    eventually("the workloads to go", lambda: not kubectl.items("statefulsets,deployments"))
    kubectl.delete_pods()
    eventually("the store to go", lambda: not kubectl.items("streamstates"))

    declare(kubectl, old_image)
    assert "format level is 2" in small.await_reason(CLUSTER, "ImageTooOld")
    kubectl.patch(CLUSTER, {"image": release.image})
    small.await_condition(CLUSTER, "Ready")
    assert records(small) == ["first"]
