import contextlib

import pytest

from harness.millrace import DevCluster, ProcessCluster
from harness.object_storage import Site
from harness.seaweedfs import SeaweedFS
from harness.secured import SecuredCluster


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
def unstarted_secured(tmp_path):
    with contextlib.closing(SecuredCluster(tmp_path)) as cluster:
        yield cluster


@pytest.fixture
def secured(unstarted_secured):
    """The same, with a listener of each kind and no open one."""
    unstarted_secured.start()
    return unstarted_secured


@pytest.fixture
def site(tmp_path):
    """A bucket in a directory, which starts clusters that use it."""
    with Site(tmp_path) as site:
        yield site


@pytest.fixture(scope="module")
def s3_server(tmp_path_factory):
    with contextlib.closing(SeaweedFS(tmp_path_factory.mktemp("s3"))) as server:
        server.start()
        yield server


@pytest.fixture
def dev(tmp_path):
    with contextlib.closing(DevCluster(tmp_path)) as cluster:
        yield cluster
