"""`millrace cluster recover` ends a wait, with what `millrace cluster status` says to pass."""

import json
import os
import pty
import re
import shutil
import subprocess

from harness import paths
from harness.millrace import refusal
from harness.process import kill_together
from harness.reader import read_all
from harness.waiting import eventually, throughout
from harness.workload import Workload
from harness.writer import Writer


def run(cluster, *words: str, typed: str | None = None) -> subprocess.CompletedProcess:
    """With `typed`, on a terminal."""
    command = [paths.binary(), "cluster", *words, f"--coordinator={cluster.coordinator_address}"]
    keyboard, terminal = pty.openpty()
    try:
        os.write(keyboard, f"{typed}\n".encode())
        stdin = subprocess.DEVNULL if typed is None else terminal
        return subprocess.run(command, stdin=stdin, capture_output=True, text=True, timeout=240)
    finally:
        os.close(keyboard)
        os.close(terminal)


def succeed(cluster, *words: str, **keywords) -> str:
    done = run(cluster, *words, **keywords)
    assert done.returncode == 0, done.stderr
    return done.stdout


def advice(cluster) -> list[str]:
    return re.findall(r"^  (--\S+)", succeed(cluster, "status"), re.MULTILINE)


def test_the_store_and_a_volume_are_lost_together(cluster, tmp_path):
    cluster.admin.create_topic("t", 3)
    cluster.admin.await_in_sync("t")
    before = cluster.status()
    volumes = [broker["volume"] for broker in before["brokers"]]
    with Workload(cluster.bootstrap, "t", 20_000) as workload:
        workload.await_progress()
        kill_together([cluster.coordinator, cluster.brokers[2]])
        shutil.rmtree(tmp_path / "coordinator")
        cluster.coordinator.start()
        word = f"--lost-volume={volumes[2]}"
        eventually("the wait for broker 2", lambda: advice(cluster) == [word])

        for words, typed, code, cause in [
            ([word], None, 2, "--yes"),
            ([word], "no", 1, "not confirmed"),
            ([word, f"--lost-volume={'A' * 22}", "--yes"], None, 1, "no broker has the volume"),
        ]:
            done = run(cluster, "recover", *words, typed=typed)
            assert (done.returncode, done.stdout) == (code, ""), done.stderr
            assert cause in done.stderr
        assert "needs brokers [2]" in cluster.status()["waitingFor"]

        succeed(cluster, "recover", word, typed="yes")
        workload.await_progress()
        assert cluster.status()["clusterId"] == before["clusterId"]
        mistake = run(cluster, "recover", f"--lost-volume={volumes[0]}", "--yes")
        assert "broker 0 is running on it" in mistake.stderr

        cluster.coordinator.kill()
        cluster.coordinator.start()
        assert "declared lost" in refusal([*cluster.brokers[2].command, "--log-level=error"])
        shutil.rmtree(cluster.data[2])
        cluster.brokers[2].start()
        assert workload.finish() == 20_000
    cluster.verify_replicas("t")


def test_a_loss_is_accepted_and_reported(cluster):
    """One topic is left with a replica that fell behind, and one with a log that has failed."""
    cluster.admin.create_topic("behind", 1, 2)
    cluster.admin.create_topic("failed", 3, 1)
    leader, laggard = cluster.admin.await_in_sync("behind")[0].replicas
    failed = [p.leader for p in cluster.admin.await_in_sync("failed")].index(laggard)
    Writer(cluster.bootstrap, "failed").write(b"lost", failed)
    folder = cluster.replica(laggard, cluster.admin.topic_id("failed"), failed)
    writer = Writer(cluster.bootstrap, "behind")
    writer.write(b"kept")
    cluster.brokers[laggard].terminate()
    assert [writer.write(b"lost") for _ in range(2)] == [1, 2]
    cluster.brokers[leader].terminate()
    shutil.rmtree(cluster.data[leader])
    # Without its checkpoint too, nothing shows which offsets are missing, so the whole log fails.
    for path in folder.iterdir():
        path.unlink()
    cluster.brokers[laggard].start()
    cluster.brokers[leader].start()

    # The wiped broker also held the only replica of a partition of "failed".
    eventually("three to wait", lambda: len(cluster.status()["recovery"]["acceptDataLoss"]) == 3)
    words = advice(cluster)
    stale = run(cluster, "recover", "--accept-data-loss=behind:0:0", "--yes")
    assert (stale.returncode, "waits for no loss in epoch 0" in stale.stderr) == (1, True)
    throughout("they wait", lambda: cluster.status()["offlinePartitions"] == 3, 1)

    after = json.loads(succeed(cluster, "recover", *words, "--yes", "-o", "json"))
    assert after["offlinePartitions"] == 0
    reports = "\n".join(after["warnings"])
    assert re.search(f'"behind" lost data.* broker {laggard} leads from offset 1;', reports)
    assert re.search(f'{failed} of "failed" lost data.* discards its failed log', reports)

    assert Writer(cluster.bootstrap, "behind").write(b"new") == 1
    assert [r.value for r in read_all(cluster.bootstrap, "behind")[0]] == [b"kept", b"new"]
    cluster.verify_replicas("behind")
    assert Writer(cluster.bootstrap, "failed").write(b"new", failed) == 0
