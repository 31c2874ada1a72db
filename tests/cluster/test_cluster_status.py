"""What `millrace cluster` says about versions and losses, also to the last release."""

import subprocess

from harness import last_release, paths
from harness.commands import Commands
from harness.millrace import refusal
from harness.waiting import eventually


def cluster_command(cluster, *words: str) -> list[str]:
    target = f"--coordinator={cluster.coordinator_address}"
    return [str(paths.binary()), "cluster", *words, target]


def test_the_commands_follow_an_upgrade(unstarted):
    cluster = unstarted
    for process in cluster.processes:
        last_release.install(process, last_release.binary())
    cluster.start()
    millrace = Commands(f"--coordinator={cluster.coordinator_address}")

    status = cluster.status()
    assert (status["versions"]["coordinators"], status["losses"]) == (["0.1.0"], [])
    assert {broker["disk"] for broker in status["brokers"]} == {None}
    assert b"level 1; no rollback" in millrace("cluster status")
    assert "release 0.1" in refusal(cluster_command(cluster, "finalize"))
    assert "release 0.1" in refusal(cluster_command(cluster, "acknowledge-loss", "loss-1"))

    def upgrade(process) -> None:
        process.terminate()
        last_release.install(process, paths.binary())
        process.start()

    def says(text: str) -> bool:
        done = subprocess.run(cluster_command(cluster, "status"), capture_output=True, text=True)
        return text in done.stdout

    upgrade(cluster.coordinator)
    eventually("the old brokers to show", lambda: says("brokers 0.1.0"))
    assert says("level 1; a rollback is possible")
    assert says("waits, because broker 0 supports only format level 1")
    assert "broker 0 supports only" in refusal(cluster_command(cluster, "finalize"))

    for broker in cluster.brokers:
        upgrade(broker)
    eventually("the delay to run", lambda: says("Finalize:    in "))
    assert b"level 2; no rollback" in millrace("cluster finalize")
    unknown = refusal(cluster_command(cluster, "acknowledge-loss", "loss-1"))
    assert 'no unacknowledged loss has the id "loss-1"' in unknown

    # The operator tells by these words that an image is too old for the volumes that it was given.
    broker = cluster.brokers[0]
    broker.terminate()
    last_release.install(broker, last_release.binary())
    broker.start()
    eventually("the old broker to exit", lambda: not broker.running)
    assert broker.end() == 1
    assert "the cluster's format level is 2" in broker.output().splitlines()[-1]


def test_a_build_tells_which_format_levels_it_supports():
    """The operator tells an image that is too old by these words."""
    assert Commands()("format-level --require=2").strip() == b"2"
    too_new = [str(paths.binary()), "format-level", "--require=3"]
    assert "supports format levels up to 2" in refusal(too_new)
    old = [last_release.binary(), "format-level", "--require=2"]
    done = subprocess.run(old, capture_output=True, text=True)
    assert "unrecognized subcommand 'format-level'" in done.stderr
