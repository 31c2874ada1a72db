import contextlib
import os

import pytest

from differential.rig import clusters
from differential.rig.bench import Bench


@pytest.fixture(scope="session")
def bench(tmp_path_factory):
    with contextlib.ExitStack() as stack:

        def start(make) -> list[str]:
            folder = tmp_path_factory.mktemp(make.__name__)
            cluster = stack.enter_context(contextlib.closing(make(folder)))
            cluster.start()
            return cluster.addresses

        running = os.environ.get("MILLRACE_DIFF_KAFKA")
        kafka = running.split(",") if running else start(clusters.kafka)
        mirrored = os.environ.get("MILLRACE_DIFF_SELF") == "1"
        yield Bench(kafka, kafka if mirrored else start(clusters.millrace))
