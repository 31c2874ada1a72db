"""What every Python tier gets: readable assertions, logs with a failure, and a list of skips."""

import math
import os
from collections import Counter
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness")

SHOWN_LINES = 80

# The files that take longest. They go first, so that the others run beside them and not after.
LONGEST = {
    "cluster": "faults bucket_ownership bucket_faults bucket_changes lag scaling mirror restore "
    "tiering cleaning commands failover",
    "differential": "differential",
    "interop": "groups coordinator_crash authentication migration commands tools reassignment "
    "streams connect franz_go_suite exactly_once",
}


def pytest_collection_modifyitems(items):
    def rank(item) -> float:
        names = LONGEST.get(item.path.parent.name, "").split()
        name = item.path.stem.removeprefix("test_")
        return names.index(name) if name in names else math.inf

    items.sort(key=rank)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    folder = getattr(item, "funcargs", {}).get("tmp_path")
    if report.failed and folder:
        for log in sorted(folder.glob("*.log")):
            lines = log.read_text(errors="replace").splitlines()
            report.sections.append((f"the end of {log}", "\n".join(lines[-SHOWN_LINES:])))
    return report


def pytest_terminal_summary(terminalreporter):
    """Hands `tests/run` the reasons for what was skipped."""
    if path := os.environ.get("MILLRACE_LEFT_OUT"):
        skipped = terminalreporter.stats.get("skipped", [])
        reasons = Counter(it.longrepr[2].removeprefix("Skipped: ") for it in skipped)
        lines = (f"left out {count} of its tests: {why}\n" for why, count in reasons.items())
        Path(path).write_text("".join(lines))
