"""What the servers hold on to in a long run, and whether that stays flat."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple


class Sample(NamedTuple):
    """Taken once the cluster has healed. `progress` runs from 0 to 1."""

    progress: float
    memory_kib: int
    open_files: int
    disk_kib: int


# What a measure may gain, beyond a tenth.
SLACK = {"memory_kib": 1024, "open_files": 4, "disk_kib": 1024}


def levels(samples: Sequence[Sample], measure: str, since: float) -> tuple[float, float]:
    """The peak from `since` until the last quarter, and the median of that quarter."""
    earlier = [getattr(sample, measure) for sample in samples if since <= sample.progress < 0.75]
    last = [getattr(sample, measure) for sample in samples if sample.progress >= 0.75]
    return max(earlier), statistics.median(last)


def verify_flat(name: str, samples: Sequence[Sample], since: float) -> None:
    for measure, slack in SLACK.items():
        before, after = levels(samples, measure, since)
        assert after <= before * 1.1 + slack, f"{name}: {measure} grew from {before} to {after}"
