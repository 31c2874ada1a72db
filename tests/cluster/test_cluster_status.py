"""What `millrace cluster` reports about versions, losses and faults, with either release."""

import datetime
import subprocess

from harness import last_release, paths, ports
from harness.certificates import Authority
from harness.commands import Commands
from harness.metrics import Page
from harness.millrace import refusal
from harness.shared_cluster import expired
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

    # The operator matches this message to detect an image that is too old for its volumes.
    broker = cluster.brokers[0]
    broker.terminate()
    last_release.install(broker, last_release.binary())
    broker.start()
    eventually("the old broker to exit", lambda: not broker.running)
    assert broker.end() == 1
    assert "the cluster's format level is 2" in broker.output().splitlines()[-1]


def test_a_build_tells_which_format_levels_it_supports():
    """The operator matches these messages to detect an image that is too old."""
    assert Commands()("format-level --require=2").strip() == b"2"
    too_new = [str(paths.binary()), "format-level", "--require=3"]
    assert "supports format levels up to 2" in refusal(too_new)
    old = [last_release.binary(), "format-level", "--require=2"]
    done = subprocess.run(old, capture_output=True, text=True)
    assert "unrecognized subcommand 'format-level'" in done.stderr


def test_an_expired_certificate_shows_wherever_status_is_asked(unstarted, tmp_path):
    cluster, authority = unstarted, Authority(tmp_path / "ca")
    leaves = [authority.issue_listener(f"leaf-{number}") for number in range(3)]
    addresses, metrics = [ports.address() for _ in leaves], cluster.serve_metrics()[-1]
    for number, leaf in enumerate(leaves):
        secure = f"name=tls,listen={addresses[number]},tls={leaf}"
        cluster.replace_listeners(
            number, [f"name=plain,listen={cluster.addresses[number]}", secure]
        )
    cluster.start()
    settings = tmp_path / "client.properties"
    settings.write_text(f"security.protocol=SSL\nssl.ca.location={authority.certificate}\n")
    client = Commands(f"--bootstrap={addresses[0]}", "-F", str(settings))
    assert client.json("cluster status")["healthy"]

    def pair(directory, stem: str) -> dict[str, str]:
        return {f"tls.{end}": (directory / f"{stem}.{end}").read_text() for end in ("crt", "key")}

    old = expired(pair(leaves[2], "tls"), pair(tmp_path / "ca", "ca"), tmp_path)
    (leaves[2] / "tls.crt").write_text(old["tls.crt"])

    def expired_listeners() -> list:
        return [broker["expiredListeners"] for broker in cluster.status()["brokers"]]

    eventually("the coordinator to know", lambda: expired_listeners() == [[], [], ["tls"]])
    seen = client.json("cluster status")
    (fault,) = seen["brokerFaults"]
    assert (seen["healthy"], fault.startswith("broker 2"), "expired" in fault) == (
        False,
        True,
        True,
    )
    expiry = Page(metrics).value("millrace_broker_certificate_expiry_timestamp_seconds")
    assert expiry == datetime.datetime(2021, 1, 1, tzinfo=datetime.UTC).timestamp()
