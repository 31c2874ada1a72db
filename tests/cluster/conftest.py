import contextlib

import pytest

from harness.millrace import DevCluster, ProcessCluster


@pytest.fixture
def unstarted(tmp_path):
    with contextlib.closing(ProcessCluster(tmp_path)) as cluster:
        yield cluster


@pytest.fixture
def cluster(unstarted):
    """A coordinator and three brokers, each a process."""
    unstarted.start()
    return unstarted


@pytest.fixture
def dev(tmp_path):
    with contextlib.closing(DevCluster(tmp_path)) as cluster:
        yield cluster
