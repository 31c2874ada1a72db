"""Random faults, among writes and commits whose history is judged after each."""

import os
import random
import subprocess
import sys

import pytest

from harness import paths
from harness.clocks import Clock
from harness.needs import need_namespaces, need_program
from harness.process import TIED

DURATION_S = int(os.environ.get("MILLRACE_FAULTS_SECONDS", 0))
SEED = int(os.environ.get("MILLRACE_FAULTS_SEED") or (random.randrange(10**6) if DURATION_S else 1))
ONLY = os.environ.get("MILLRACE_FAULTS_ONLY", "")


@pytest.mark.timeout(DURATION_S + 900)
def test_nothing_acknowledged_is_lost_and_the_cluster_heals(tmp_path):
    for program in ("nsenter", "ip", "nft", "strace"):
        need_program(program)
    # The run itself could not be left out for want of libfaketime.
    Clock(tmp_path / "probe.clock").prefix()
    unshare = need_namespaces("net", "mount", probe="nft add table ip probe")
    run = [sys.executable, "-m", "harness.faults", tmp_path, str(SEED), str(DURATION_S), ONLY]
    environment = os.environ | {"MILLRACE_BIN": str(paths.binary())}
    done = subprocess.run(
        [*unshare, *TIED, *run], cwd=paths.ROOT / "tests", env=environment, check=False
    )
    assert done.returncode == 0, f"with MILLRACE_FAULTS_SEED={SEED}"
