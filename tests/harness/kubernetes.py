"""The example cluster on Kubernetes, with a client's pod beside it."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from harness import paths
from harness.admin import Admin
from harness.kubectl import Kubectl
from harness.manifests import manifest
from harness.remote import Remote
from harness.waiting import eventually
from harness.workload import Workload

EXAMPLES = paths.ROOT / "deploy" / "examples"
CLUSTER = "streamcluster/events"
HEAD = "streamstate/events-state"
BOOTSTRAP = "events-bootstrap:9092"
MOUNT_PATH = "/kafka"
OUR_KINDS = (
    "streamclusters,streamtopics,streamusers,streamstates,statefulsets,deployments,services,"
    "networkpolicies,secrets,configmaps,poddisruptionbudgets,persistentvolumeclaims,"
    "streamconnects,streamconnectors,streammirrors"
)
_ADMISSION = "admissionregistration.k8s.io/v1"
_RESTRICTED = {
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "runAsNonRoot": True,
    "runAsUser": 65532,
    "seccompProfile": {"type": "RuntimeDefault"},
}
_PROBE = json.dumps(
    {"spec": {"containers": [{"name": "probe", "image": "none", "securityContext": _RESTRICTED}]}}
)
# One kubectl sends one object at a time.
_APPLIERS = 8


def stream_topic(name: str, **spec) -> dict:
    return manifest("StreamTopic", name, {"clusterRef": {"name": "events"}, **spec})


class ExampleCluster:
    def __init__(self, kubectl: Kubectl):
        self.kubectl = kubectl
        # By the pod's uid, the restarts that a test has caused.
        self._restarts_caused: dict[str, int] = {}

    def start_client(
        self, image: str, secret: str | None = None, name: str = "client", **container
    ) -> None:
        """With that Secret, if any, at `MOUNT_PATH`."""
        container |= {"name": "client", "image": image, "securityContext": _RESTRICTED}
        spec = {"containers": [container], "automountServiceAccountToken": False}
        if secret:
            spec["volumes"] = [{"name": "user", "secret": {"secretName": secret}}]
            container["volumeMounts"] = [{"name": "user", "mountPath": MOUNT_PATH}]
        # As process 1 it ignores SIGTERM.
        spec["terminationGracePeriodSeconds"] = 1
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
        # A new namespace takes no pod until it has its service account.
        eventually("the client's pod to be accepted", lambda: self.kubectl.apply(pod) is None)
        self.kubectl.await_ready(f"pod/{name}")

    def admin(self) -> Admin:
        return self.in_pod(Admin, BOOTSTRAP)

    def workload(self, topic: str, *arguments) -> Workload:
        return self.in_pod(Workload, BOOTSTRAP, topic, *arguments)

    def declare_topic(self, name: str, **spec) -> str:
        """Applies a StreamTopic, and returns how kubectl names it."""
        self.kubectl.apply(stream_topic(name, **spec))
        return f"streamtopic/{name}"

    def declare_topics(self, prefix: str, count: int, **spec) -> None:
        """At once, and labelled `set=PREFIX`."""
        topics = [stream_topic(f"{prefix}-{n}", **spec) for n in range(count)]
        for topic in topics:
            topic["metadata"]["labels"] = {"set": prefix}

        def apply(share: int) -> None:
            listed = {"apiVersion": "v1", "kind": "List", "items": topics[share::_APPLIERS]}
            self.kubectl.apply(listed, "--server-side")

        with ThreadPoolExecutor(_APPLIERS) as pool:
            list(pool.map(apply, range(min(count, _APPLIERS))))

    def await_topics(self, prefix: str, count: int) -> None:
        def ready() -> bool:
            table = self.kubectl("get", "streamtopics", f"--selector=set={prefix}", "--no-headers")
            found = [row.split()[1] for row in table.splitlines()].count("True")
            assert found == count, f"{found} are"
            return True

        eventually(f"{count} topics to be ready", ready, 480, pause_s=count / 500)

    def await_condition(self, resource: str, kind: str, status: str = "True") -> str:
        """Waits for a condition that describes the present spec, and returns its message."""

        def condition() -> dict | None:
            found = self.kubectl.get(resource)
            assert found["status"]["observedGeneration"] == found["metadata"]["generation"]
            conditions = {c["type"]: c for c in found["status"]["conditions"]}
            assert conditions.get(kind, {}).get("status") == status, conditions
            return conditions[kind]

        met = eventually(f"{resource} to be {kind}={status}", condition, 180, pause_s=0.3)
        return met["message"]

    def head(self) -> dict:
        return self.kubectl.get(HEAD)["spec"]

    def pods(self, role: str) -> dict[str, dict]:
        """Those of "broker" or of "coordinator", by name."""
        return _of_role(self.kubectl.items("pods"), role)

    def pod_ids(self) -> set[str]:
        return {pod["metadata"]["uid"] for pod in self.kubectl.items("pods")}

    def active_coordinator(self) -> str:
        def named() -> str:
            name = self.kubectl.get(CLUSTER)["status"].get("activeCoordinator")
            assert name in self.pods("coordinator")
            # The status may trail a takeover, and the pod's own word does not.
            assert f"is active term={self.head()['term']}\n" in self.kubectl("logs", name)
            return name

        return eventually("the status to name the active coordinator", named)

    def force_delete(self, *names: str) -> None:
        self.kubectl("delete", "pod", "--force", "--grace-period=0", "--wait=false", *names)

    def await_restart(self, name: str) -> None:
        """Of a pod whose node was stopped. That one restart does not count as a crash."""
        uid = self.kubectl.get(f"pod/{name}")["metadata"]["uid"]
        expected = self._restarts_caused.get(uid, 0) + 1

        def restarts() -> int:
            return self.kubectl.get(f"pod/{name}")["status"]["containerStatuses"][0]["restartCount"]

        eventually(f"{name} to restart", lambda: restarts() >= expected, 300)
        self._restarts_caused[uid] = expected

    def status(self) -> dict:
        return self.kubectl.get(CLUSTER)["status"]

    def await_warning(self, text: str) -> str:
        def found() -> list[str]:
            warnings = self.status().get("warnings", [])
            return [warning for warning in warnings if text in warning]

        return eventually(f"a warning with {text!r}", found, 180)[0]

    def await_reason(self, resource: str, reason: str) -> str:
        """Waits until that is why it is not ready, and returns the message."""

        def message() -> str:
            found = self.kubectl.get(resource)
            assert found["status"]["observedGeneration"] == found["metadata"]["generation"]
            ready = next(it for it in found["status"]["conditions"] if it["type"] == "Ready")
            assert ready["reason"] == reason, ready
            return ready["message"]

        return eventually(f"{resource} to say {reason}", message, 180, pause_s=0.3)

    def confirm(self, resource: str, message: str) -> None:
        """Sets the annotation to the value that the message gives."""
        value = re.search(r'annotation millrace.dev/confirm to "([^"]+)"', message)[1]
        self.kubectl.annotate(resource, "millrace.dev/confirm", value)

    @contextlib.contextmanager
    def pods_denied(self, condition: str) -> Iterator[None]:
        """An admission policy rejects this namespace's pods for which the CEL condition holds."""
        kubectl, name = self.kubectl, f"deny-{self.kubectl.namespace}"
        rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"]}
        denial = {"expression": f"!({condition})", "reason": "Forbidden", "message": "not here"}
        namespace = {"matchLabels": {"kubernetes.io/metadata.name": kubectl.namespace}}
        specs = {
            "ValidatingAdmissionPolicy": {
                "matchConstraints": {
                    "resourceRules": [rule | {"resources": ["pods"]}],
                    "namespaceSelector": namespace,
                },
                "validations": [
                    denial,
                    {"expression": "object.metadata.?name.orValue('') != 'probe'"},
                ],
            },
            "ValidatingAdmissionPolicyBinding": {"policyName": name, "validationActions": ["Deny"]},
        }

        def is_in_effect() -> bool:
            try:
                kubectl("run", "probe", "--image=none", "--dry-run=server", f"--overrides={_PROBE}")
            except AssertionError as error:
                return name in str(error)
            return False

        try:
            for kind, spec in specs.items():
                kubectl.apply(manifest(kind, name, spec) | {"apiVersion": _ADMISSION})
            eventually("the policy to take effect", is_in_effect)
            yield
        finally:
            kubectl("delete", ",".join(specs), name, "--ignore-not-found")

    def await_whole(self) -> None:
        """Every pod is there and ready, none has crashed, and the cluster says that it is Ready."""

        def ready(pods: dict[str, dict], count: int) -> dict[str, dict]:
            statuses = {
                name: container | {"uid": pod["metadata"]["uid"]}
                for name, pod in pods.items()
                for container in pod["status"].get("containerStatuses", [])
            }
            assert [status["ready"] for status in statuses.values()] == [True] * count, statuses
            return statuses

        def whole() -> dict[str, dict]:
            pods = self.kubectl.items("pods")
            return ready(_of_role(pods, "broker"), 3) | ready(_of_role(pods, "coordinator"), 2)

        for name, status in eventually("all pods to be ready", whole, 300, pause_s=0.5).items():
            if status["restartCount"] > self._restarts_caused.get(status["uid"], 0):
                # A force-deleted pod may still hold the volume when its successor starts.
                assert "another process" in self.kubectl("logs", "--previous", name), name
        self.await_condition(CLUSTER, "Ready")

    def in_pod(self, factory: Callable, *arguments) -> Remote:
        return Remote(self.kubectl.command("exec", "--stdin", "client", "--"), factory, *arguments)


def _of_role(pods: list[dict], role: str) -> dict[str, dict]:
    named = {pod["metadata"]["name"]: pod for pod in pods}
    return {name: pod for name, pod in named.items() if name.startswith(f"events-{role}-")}
