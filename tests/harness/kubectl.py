"""kubectl and Helm, bound to one kubeconfig and one namespace."""

import base64
import contextlib
import json
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass

from harness import programs
from harness.api_reader import reader

_TIMEOUT_S = 600


@dataclass(frozen=True)
class Kubectl:
    kubeconfig: str
    namespace: str

    def __call__(self, *arguments: object, stdin: str = "") -> str:
        return programs.output(self.command(*arguments), stdin, timeout_s=_TIMEOUT_S)

    def command(self, *arguments: object, program: str = "kubectl") -> list[str]:
        binding = [f"--kubeconfig={self.kubeconfig}", f"--namespace={self.namespace}"]
        return [program, *binding, *map(str, arguments)]

    def helm(self, *arguments: object) -> str:
        return programs.output(self.command(*arguments, program="helm"), timeout_s=_TIMEOUT_S)

    def apply(self, manifest: dict, *flags: str) -> None:
        self("apply", *flags, "--filename=-", stdin=json.dumps(manifest))

    def patch(self, resource: str, spec: dict) -> None:
        self("patch", resource, "--type=merge", "--patch", json.dumps({"spec": spec}))

    def annotate(self, resource: str, key: str, value: str | None) -> None:
        self("annotate", "--overwrite", resource, f"{key}-" if value is None else f"{key}={value}")

    def versions(self, kinds: str) -> dict[str, str]:
        """The resourceVersion of each object, which any write changes."""
        found = ((it["kind"].lower(), it["metadata"]) for it in self.items(kinds))
        return {f"{kind}/{it['name']}": it["resourceVersion"] for kind, it in found}

    def get(self, resource: str) -> dict:
        """By `KIND/NAME`."""
        return reader(self.kubeconfig).get(self.namespace, *resource.split("/"))

    def items(self, kinds: str, selector: str = "") -> list[dict]:
        """Of those kinds, which commas part."""
        of_kind = reader(self.kubeconfig).items
        return [it for kind in kinds.split(",") for it in of_kind(self.namespace, kind, selector)]

    def secret(self, name: str) -> dict[str, str]:
        return self.decoded(self.get(f"secret/{name}"))

    @staticmethod
    def decoded(secret: dict) -> dict[str, str]:
        return {key: base64.b64decode(value).decode() for key, value in secret["data"].items()}

    def put_secret(self, name: str, files: dict[str, str]) -> None:
        self.apply(
            {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": files}
        )

    def await_ready(self, *resources: str) -> None:
        self("wait", "--for=condition=Ready", "--timeout=300s", *resources)

    def create_namespace(self) -> None:
        """With the strictest Pod Security Standard enforced."""
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        metadata = {"name": self.namespace, "labels": labels}
        manifest = {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}
        self("create", "--filename=-", stdin=json.dumps(manifest))

    def delete_pods(self) -> None:
        """Without the time that a broker gives its coordinator, which is going too.

        A namespace with pods in it takes half their grace period to go, however soon they stop.
        """
        self("delete", "pods", "--all", "--grace-period=1", "--timeout=180s")

    def delete_namespace(self) -> None:
        """With the volumes that outlive it."""
        self("delete", "namespace", self.namespace, "--ignore-not-found", "--timeout=300s")
        self.free_volumes()

    def volumes(self) -> list[dict]:
        return self.items("persistentvolumes", f"millrace.dev/namespace={self.namespace}")

    def free_volumes(self) -> None:
        for volume in self.volumes():
            if volume["spec"]["persistentVolumeReclaimPolicy"] == "Retain":
                name = f"persistentvolume/{volume['metadata']['name']}"
                self.patch(name, {"persistentVolumeReclaimPolicy": "Delete"})

    @contextlib.contextmanager
    def scratch_namespace(self) -> Iterator[None]:
        """Creates it, and in the end deletes it without waiting for any broker's shutdown."""
        self.create_namespace()
        try:
            yield
        finally:
            self("delete", "namespace", self.namespace, "--ignore-not-found", "--wait=false")
            self("delete", "statefulsets,deployments", "--all", "--timeout=180s")
            self.delete_pods()
            self.delete_namespace()

    def diagnosis(self) -> str:
        """What a person would look at first."""
        commands = [
            ["get", "pods,millrace,streamstates", "--output=wide"],
            ["events"],
        ]
        for pod in _shown(self.command("get", "pods", "--output=name")).split():
            commands += [["logs", pod, "--tail=60"], ["logs", pod, "--tail=30", "--previous"]]
        outputs = ((" ".join(words), _shown(self.command(*words))) for words in commands)
        return "\n".join(f"$ kubectl {words}\n{text[-10_000:]}" for words, text in outputs if text)


def _shown(command: list[str]) -> str:
    """Whether or not it succeeds."""
    done = subprocess.run(command, input="", capture_output=True, text=True, timeout=_TIMEOUT_S)
    return done.stdout
