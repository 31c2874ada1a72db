"""The benchmark's short form: every trial runs, and counts its records back, on both systems."""

import subprocess
import sys
from xml.etree import ElementTree

from bench import report
from harness import paths


def test_every_trial_runs(capsys, tmp_path):
    chart = tmp_path / "chart.svg"
    command = [sys.executable, "-m", "bench", "--runs=1", "--scale=0.02", f"--chart={chart}"]
    done = subprocess.run(command, cwd=paths.ROOT / "tests", stdout=subprocess.PIPE, text=True)
    assert done.returncode == 0
    assert all(f"| {row.label} |" in done.stdout for row in report.ROWS)
    assert "| Partitions | 20 | 200 | 1,000 |" in done.stdout
    assert "Synced writes" in ElementTree.parse(chart).getroot().itertext()
    with capsys.disabled():
        print(f"\nToo short to judge speed by. {done.stdout}")


def test_more_is_better_only_for_a_rate():
    def line(figure: str, ours: list[float], theirs: list[float]) -> str:
        results = {("millrace", "small", figure): ours, ("kafka", "small", figure): theirs}
        (row,) = report.measured(results)
        (found,) = (it for it in report.comparison(results).splitlines() if row.label in it)
        return found.removeprefix(f"| {row.label} ")

    assert line("records_per_s", [900, 200, 400], [100]) == "| 400 (200 to 900) | 100 | 4.00 | 3 |"
    assert line("memory_mib", [400], [100]) == "| 400 | 100 | 0.25 | 10, **missed** |"
