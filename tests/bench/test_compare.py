"""The benchmark's short form: Kafka's own Java producer stores every record in both systems."""

import subprocess
import sys

from harness import paths


def test_producer_performance_runs_against_both(capsys):
    command = [sys.executable, "-m", "bench", "--runs=1", "--scale=0.05"]
    done = subprocess.run(command, cwd=paths.ROOT / "tests", stdout=subprocess.PIPE, text=True)
    assert done.returncode == 0
    assert done.stdout.count("| Records a second |") == 2
    with capsys.disabled():
        print(f"\nToo short to judge speed by. {done.stdout}")
