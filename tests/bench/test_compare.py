"""The benchmark's short form: every trial runs, and counts its records back."""

import os
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from bench import report, trials
from bench.systems import system
from harness import paths

# The longest is first, so that the others run beside it.
TRIALS = {
    "faults": {"start", "faults"},
    "crowded": {"crowded"},
    "loads": {trial.__name__ for trial in trials.LOADS},
}


def compare(folder, *flags: str) -> subprocess.CompletedProcess:
    """As `compare` runs it, but with the tests' build."""
    command = [sys.executable, "-m", "bench", "--runs=1", "--scale=0.02", *flags]
    environment = os.environ | {"PYTHONPATH": str(paths.ROOT / "tests")}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_a_chart_without_a_folder_is_refused_before_the_runs(tmp_path):
    done = compare(tmp_path, "--chart=absent/chart.svg", "--only=growth")
    assert (done.returncode, done.stdout) == (2, "")
    assert f"no folder {tmp_path / 'absent'}" in done.stderr


@pytest.mark.parametrize("part", TRIALS)
def test_a_part_runs_its_trials_on_both_systems(part, tmp_path):
    done = compare(tmp_path, "--chart=chart.svg", f"--only={part}")
    assert done.returncode == 0, done.stderr
    rows = [row for row in report.ROWS if row.trial in TRIALS[part]]
    assert [row for row in report.ROWS if f"| {row.label} |" in done.stdout] == rows
    drawn = "".join(ElementTree.parse(tmp_path / "chart.svg").getroot().itertext())
    assert ("Synced writes" in drawn) == (part == "loads")


def test_a_baseline_takes_kafkas_place(tmp_path):
    started = tmp_path / "started"
    baseline = tmp_path / "baseline"
    baseline.write_text(f'#!/bin/sh\necho "$1" >>{started}\nexec {paths.binary()} "$@"\n')
    baseline.chmod(0o755)
    done = compare(tmp_path, "--baseline=baseline")
    assert done.returncode == 0, done.stderr
    assert sorted(started.read_text().split()) == ["broker"] * 3 + ["coordinator"]
    rows = [row for row in report.ROWS if row.trial in TRIALS["loads"]]
    assert [row for row in report.ROWS if f"| {row.label} |" in done.stdout] == rows


def test_those_parts_give_every_row_without_tls():
    assert {row.trial for row in report.ROWS}.difference(*TRIALS.values()) == {"large_tls"}


def test_growth_runs_at_each_size(tmp_path):
    done = compare(tmp_path, "--only=growth")
    assert done.returncode == 0, done.stderr
    assert "| Partitions | 20 | 200 | 1,000 |" in done.stdout


def test_the_trial_with_tls_runs_on_millrace():
    """A further Kafka cluster would take longer to start than the trial is worth here."""
    with system("millrace", 0.02, tls=True) as millrace:
        millrace.start()
        figures = trials.large_tls(millrace, trials.Terms(0.02))
    assert figures["records"] == 20_000
    assert all(figures[row.figure] > 0 for row in report.ROWS if row.trial == "large_tls")


def test_more_is_better_only_for_a_rate():
    def line(figure: str, ours: list[float], theirs: list[float]) -> str:
        results = {("millrace", "small", figure): ours, ("kafka", "small", figure): theirs}
        (row,) = report.measured(results)
        (found,) = (it for it in report.comparison(results).splitlines() if row.label in it)
        return found.removeprefix(f"| {row.label} ")

    assert line("records_per_s", [900, 200, 400], [100]) == "| 400 (200 to 900) | 100 | 4.00 | 3 |"
    assert line("memory_mib", [400], [100]) == "| 400 | 100 | 0.25 | 10, **missed** |"
