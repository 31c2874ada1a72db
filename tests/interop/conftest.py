import contextlib
import functools

import pytest

pytest.register_assert_rewrite(
    "interop.driver", "interop.group", "interop.member", "interop.secured", "interop.stage"
)

from interop import brokers, tools  # noqa: E402
from interop.stage import Stage  # noqa: E402


@pytest.fixture(scope="package")
def shared_cluster(tmp_path_factory):
    with contextlib.closing(brokers.unstarted(tmp_path_factory.mktemp("cluster"))) as cluster:
        cluster.start()
        yield cluster


@pytest.fixture
def stage(shared_cluster, tmp_path):
    # A failure shows the logs that are in the test's directory.
    for process in shared_cluster.processes:
        (tmp_path / process.log.name).symlink_to(process.log)
    with Stage(shared_cluster, tmp_path) as stage:
        yield stage


@pytest.fixture
def tool(stage):
    return functools.partial(tools.run, stage)
