"""Plays cases on both clusters, and remembers what a whole run has seen."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from differential.rig.compare import Difference, compare
from differential.rig.scenario import Case


class Pair(NamedTuple):
    """Each cluster's addresses."""

    kafka: list[str]
    millrace: list[str]


class Bench:
    def __init__(self, mirrored: bool):
        self.mirrored = mirrored
        self.played: set[Case] = set()
        self.exercised: set[tuple[str, int]] = set()
        self.differences: list[Difference] = []

    def play(self, case: Case, pair: Pair) -> tuple[list[Difference], list[str]]:
        """The differences, and why either side broke off."""
        # A secured case has its cluster's ACLs and default quotas to itself.
        with ThreadPoolExecutor(1 if self.mirrored and case.secured else 2) as pool:
            (theirs, their_end), (ours, our_end) = pool.map(case.play, pair)
        if os.environ.get("MILLRACE_DIFF_SHOW") == "1":
            for label, step in theirs.items():
                print(f"{step.api} v{step.version} {label}: {step.answer}")
        ends = {"Kafka": their_end, "Millrace": our_end}
        failures = [f"broke off on {side}: {end}" for side, end in ends.items() if end]
        if not theirs:
            failures.append("nothing was recorded")
        found = [d for d in compare(theirs, ours) if not failures or d.step in theirs.keys() & ours]
        self.played.add(case)
        self.exercised |= {(step.api, step.version) for step in ours.values()}
        self.differences += found
        return found, failures
