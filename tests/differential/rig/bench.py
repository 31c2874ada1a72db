"""Plays cases on both clusters, and remembers what a whole run has seen."""

import os
from concurrent.futures import ThreadPoolExecutor

from differential.rig.compare import Difference, compare
from differential.rig.scenario import Case


class Bench:
    def __init__(self, kafka: list[str], millrace: list[str]):
        self.kafka, self.millrace = kafka, millrace
        self.mirrored = kafka == millrace
        self.played: set[Case] = set()
        self.exercised: set[tuple[str, int]] = set()
        self.differences: list[Difference] = []

    def play(self, case: Case) -> tuple[list[Difference], list[str]]:
        """The differences, and why either side broke off."""
        with ThreadPoolExecutor() as pool:
            (theirs, their_end), (ours, our_end) = pool.map(case.play, [self.kafka, self.millrace])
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
