"""Declares scenarios, and plays one on one cluster."""

import contextlib
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from differential.rig import schema
from differential.rig.cluster import Cluster
from differential.rig.compare import Step
from differential.rig.secured import SecuredCluster


@dataclass(frozen=True)
class Case:
    function: Callable[[Cluster, int], None]
    api: str
    version: int
    secured: bool

    def __str__(self) -> str:
        return f"{self.function.__name__}-{self.api}-v{self.version}" + "-secured" * self.secured

    def play(self, addresses: list[str]) -> tuple[dict[str, Step], str | None]:
        """The transcript, and what broke it off, for which its differences often tell why."""
        kind = SecuredCluster if self.secured else Cluster
        cluster = kind(addresses, self.function.__name__, self.api, self.version)
        failure = None
        try:
            with contextlib.closing(cluster):
                self.function(cluster, self.version)
        except Exception:
            failure = traceback.format_exc()
        return cluster.transcript(), failure


CASES: list[Case] = []


def scenario(api: str, *, since: int = 0, only: Iterable[int] | None = None, secured: bool = False):
    """Plays a function in each version of `api` that Kafka serves. In `only`, -1 is the latest.

    If `secured`, it is played on the clusters that authenticate and authorize.
    """
    served = schema.request(api).versions
    versions = [served[-1] if v == -1 else v for v in only] if only else served

    def declare(function):
        CASES.extend(Case(function, api, v, secured) for v in versions if v >= since)
        return function

    return declare
