"""The operator's Helm release."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from harness import paths
from harness.kubectl import Kubectl
from harness.waiting import eventually

CHART = paths.ROOT / "charts" / "millrace"


@dataclass(frozen=True)
class Release:
    kubectl: Kubectl
    image: str
    chart: Path
    # Long enough for a test to apply a successor.
    defaults: tuple[str, ...] = ("deletionGracePeriod=6s",)

    def apply(self, *settings: str, chart: Path | None = None) -> None:
        repository, _, tag = self.image.rpartition(":")
        settings = (f"image.repository={repository}", *self.defaults, *settings)
        values = [f"--set={it}" for it in settings]
        values.append(f"--set-string=image.tag={tag}")
        self.kubectl.helm("upgrade", "--install", "millrace", chart or self.chart, *values)
        self.kubectl("rollout", "status", "deployment/millrace-operator", "--timeout=120s")
        count = self.kubectl.get("deployment/millrace-operator")["spec"]["replicas"]
        eventually("the old pods to go", lambda: len(self.pods()) == count)

    @contextlib.contextmanager
    def changed(self, *settings: str) -> Iterator[None]:
        try:
            self.apply(*settings)
            yield
        finally:
            self.apply()

    def pods(self) -> list[dict]:
        return self.kubectl.items("pods", "app.kubernetes.io/component=operator")

    def holder(self) -> str:
        """The pod that is at work."""
        spec = self.kubectl.get("lease/millrace-operator")["spec"]
        return spec.get("holderIdentity", "").partition("_")[0]
