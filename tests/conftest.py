"""What every Python tier gets: readable assertions in the harness, and logs with a failure."""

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
