"""What every Python tier gets: readable assertions, logs with a failure, and a list of skips."""

import os
from collections import Counter
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness")

SHOWN_LINES = 80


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
