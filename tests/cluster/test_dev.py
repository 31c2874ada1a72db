"""`millrace dev`: three brokers in one process, which keeps its data."""

import pytest

from harness.process import Process
from harness.workload import RECORDS, Workload


def test_ready_means_that_all_brokers_serve(dev):
    assert dev.bootstrap in dev.start()
    assert dev.admin.brokers() == {0, 1, 2}
    dev.admin.create_topic("t", 1, replicas=3)


@pytest.mark.parametrize("stop", [Process.terminate, Process.kill], ids=["SIGTERM", "SIGKILL"])
def test_records_survive_a_restart_during_the_writes_and_another_after(dev, stop):
    dev.start()
    dev.admin.create_topic("t", 6)
    identity = dev.admin.cluster_id(), dev.admin.topic_id("t")

    with Workload(dev.bootstrap, "t") as workload:
        workload.await_progress()
        stop(dev.process)
        dev.start()
        workload.await_progress()
        assert workload.finish() == RECORDS

        stop(dev.process)
        dev.start()
        workload.verify_stored()

    dev.verify_replicas("t")
    assert (dev.admin.cluster_id(), dev.admin.topic_id("t")) == identity
