"""A loss of committed records is reported until an administrator acknowledges it."""

import os

from harness import segments
from harness.commands import Commands
from harness.metrics import Page
from harness.process import kill_together
from harness.waiting import eventually, throughout
from harness.writer import Writer


def test_a_power_cut_is_reported_until_it_is_acknowledged(unstarted):
    cluster, (metrics, *_) = unstarted, unstarted.serve_metrics()
    cluster.start()
    cluster.admin.create_topic("t", 1)
    cluster.admin.await_in_sync("t")
    writer = Writer(cluster.bootstrap, "t")
    assert [writer.write(b"record") for _ in range(20)] == list(range(20))
    topic_id = cluster.admin.topic_id("t")
    # Health checks tell the coordinator what is committed, and nothing shows when one has.
    throughout("nothing is lost yet", lambda: not cluster.status()["warnings"], 3)

    kill_together(cluster.brokers)
    for broker in range(3):
        (segment,) = segments.files(cluster.replica(broker, topic_id, 0))
        os.truncate(segment, sum(len(batch.data) for batch in segments.batches_of(segment)[:10]))
        cluster.brokers[broker].start()
    cluster.admin.await_in_sync("t")

    def is_reported() -> bool:
        return any("offsets 10 to 19" in warning for warning in cluster.status()["warnings"])

    def restart_coordinator() -> None:
        cluster.coordinator.kill()
        cluster.coordinator.start()
        eventually("the coordinator", lambda: Page(metrics).value("millrace_coordinator_active"))

    assert is_reported()
    restart_coordinator()
    assert is_reported()
    (loss,) = cluster.status()["losses"]
    assert Page(metrics).total("millrace_coordinator_unacknowledged_losses") == 1

    Commands(f"--coordinator={cluster.coordinator_address}")("cluster acknowledge-loss", loss["id"])
    restart_coordinator()
    assert (cluster.status()["losses"], is_reported()) == ([], False)
    assert Page(metrics).total("millrace_coordinator_unacknowledged_losses") == 0
