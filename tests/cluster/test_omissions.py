"""A flag or a field that is dropped deletes no record and opens no access."""

import json

from confluent_kafka import KafkaError

from harness import ports
from harness.admin import Admin
from harness.manifests import manifest
from harness.waiting import eventually
from harness.writer import Writer


def restart(process, *added: str, dropped: str | None = None) -> None:
    process.terminate()
    kept = [word for word in process.command if not (dropped and word.startswith(dropped))]
    process.command = [*kept, *added]
    process.start()


def test_a_setting_that_is_dropped_stays_until_another_value_is_stated(unstarted):
    cluster = unstarted
    cluster.coordinator.command += ["--set=log.retention.ms=-1", "--set=log.roll.ms=1000"]
    cluster.start()
    cluster.admin.create_topic("t", 1)

    def settings() -> tuple[str, str]:
        config = cluster.admin.config("t")
        return config["retention.ms"], config["segment.ms"]

    restart(cluster.coordinator, dropped="--set=")
    eventually("only the retention to stay", lambda: settings() == ("-1", "604800000"))
    advice = 'by setting log.retention.ms to "604800000"'
    assert advice in "".join(cluster.status()["warnings"])
    assert advice in cluster.coordinator.output()

    restart(cluster.coordinator, "--set=log.retention.hours=168")
    eventually("the stated value", lambda: settings() == ("604800000", "604800000"))
    assert cluster.status()["warnings"] == []


def test_dev_keeps_a_topic_compacted_when_its_manifest_stops_saying_so(dev, tmp_path):
    file = tmp_path / "topic.json"
    dev.process.command.append(f"--file={file}")
    for config in ({"cleanup.policy": "compact"}, {}):
        spec = {"clusterRef": {"name": "events"}, "config": config}
        file.write_text(json.dumps(manifest("StreamTopic", "table", spec)))
        dev.start()
        assert dev.admin.config("table")["cleanup.policy"] == "compact"
        assert ("no longer declared" in dev.process.output()) == (not config)
        dev.process.terminate()


def test_acls_outlast_the_listeners_that_authenticate(secured):
    secured.admin.create_topic("t", 1)
    plain = [ports.address() for _ in secured.brokers]
    for number, broker in enumerate(secured.brokers):
        secured.replace_listeners(number, [])
        restart(broker, f"--listen={plain[number]}")
    eventually("a warning", lambda: "--allow-unsecured" in "".join(secured.status()["warnings"]))
    bootstrap = ",".join(plain)
    eventually("the brokers to be back", lambda: Admin(bootstrap).brokers() == {0, 1, 2})
    (outcome,) = Writer(bootstrap, "t", {"enable.idempotence": False}).attempt([{"value": b"x"}])
    assert outcome.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED

    restart(secured.coordinator, "--allow-unsecured")
    eventually("the cluster to open", lambda: "t" in Admin(bootstrap).topics())
    assert Writer(bootstrap, "t").write(b"x") == 0
