import contextlib
import os

import pytest

from differential.rig import clusters, secured_clusters
from differential.rig.bench import Bench, Pair


@pytest.fixture(scope="session")
def bench():
    return Bench(mirrored=os.environ.get("MILLRACE_DIFF_SELF") == "1")


@pytest.fixture(scope="session")
def start_pair(bench, tmp_path_factory):
    with contextlib.ExitStack() as stack:

        def start(make) -> list[str]:
            folder = tmp_path_factory.mktemp(make.__name__)
            cluster = stack.enter_context(contextlib.closing(make(folder)))
            cluster.start()
            return cluster.addresses

        def start_both(variable: str, make_kafka, make_millrace) -> Pair:
            running = os.environ.get(variable)
            kafka = running.split(",") if running else start(make_kafka)
            return Pair(kafka, kafka if bench.mirrored else start(make_millrace))

        yield start_both


@pytest.fixture(scope="session")
def open_pair(start_pair):
    return start_pair("MILLRACE_DIFF_KAFKA", clusters.kafka, clusters.millrace)


@pytest.fixture(scope="session")
def secured_pair(start_pair):
    return start_pair(
        "MILLRACE_DIFF_SECURED_KAFKA", secured_clusters.Kafka, secured_clusters.Millrace
    )
