"""A Kafka Connect worker in distributed mode, and MirrorMaker 2's own driver."""

import http.client
import json
from collections.abc import Mapping
from pathlib import Path

from harness import kafka, ports, programs
from harness.process import Process
from interop import builds


class Worker(Process):
    """With Debezium as a plugin, and with sources that write in transactions."""

    def __init__(self, folder: Path, bootstrap: str):
        self._address = ports.address()
        plugins = folder / "plugins"
        plugins.mkdir()
        (plugins / "debezium").symlink_to(kafka.jars("debezium"))
        settings = {
            "bootstrap.servers": bootstrap,
            "listeners": f"http://{self._address}",
            "group.id": "workers",
            "exactly.once.source.support": "enabled",
            "plugin.path": plugins,
            "plugin.discovery": "service_load",
            **{f"{it}.storage.topic": f"workers-{it}" for it in ("config", "offset", "status")},
        }
        for part in ("key", "value"):
            settings[f"{part}.converter"] = "org.apache.kafka.connect.json.JsonConverter"
            settings[f"{part}.converter.schemas.enable"] = "false"
        super().__init__(*_launch("cli.ConnectDistributed", settings, folder / "connect"))

    def ask(self, method: str, path: str, body: object = None):
        """An error fails an assertion, so that `eventually` can wait for a worker to start."""
        connection = http.client.HTTPConnection(self._address, timeout=60)
        text = None if body is None else json.dumps(body)
        try:
            connection.request(method, path, text, {"Content-Type": "application/json"})
            answer = connection.getresponse()
            status, text = answer.status, answer.read()
        except OSError as error:
            raise AssertionError(f"{path}: {error}") from error
        finally:
            connection.close()
        assert status < 300, text
        return json.loads(text or "null")

    def await_states(self, connector: str, *states: str) -> None:
        """The connector's own, and then those of its tasks."""

        def reached() -> bool:
            status = self.ask("GET", f"/connectors/{connector}/status")
            found = tuple(it["state"] for it in (status["connector"], *status["tasks"]))
            assert found == states, status
            return True

        self.wait_until(f"{connector} was {states}", reached, 120)


def mirror_maker(folder: Path, clusters: Mapping[str, str], flows: Mapping[str, str]) -> Process:
    """`clusters` has each alias's bootstrap address, and `flows` the topic of each `a->b`."""
    settings = {
        "clusters": ",".join(clusters),
        **{f"{alias}.bootstrap.servers": address for alias, address in clusters.items()},
        **{f"{alias}.plugin.discovery": "service_load" for alias in clusters},
        **{f"{flow}.enabled": "true" for flow in flows},
        **{f"{flow}.topics": topic for flow, topic in flows.items()},
        "offset.storage.partitions": 1,
        "status.storage.partitions": 1,
        "scheduled.rebalance.max.delay.ms": 0,
        "replication.factor": -1,
        # Each record's offset is then translated exactly.
        "offset.lag.max": 0,
        "sync.group.offsets.enabled": "true",
        "sync.group.offsets.interval.seconds": 1,
        "emit.checkpoints.interval.seconds": 1,
    }
    for topic in ("checkpoints.topic", "heartbeats.topic", "offset-syncs.topic"):
        settings[f"{topic}.replication.factor"] = -1
    for store in ("config", "offset", "status"):
        settings[f"{store}.storage.replication.factor"] = -1
    return Process(*_launch("mirror.MirrorMaker", settings, folder / "mirror-maker"))


def _launch(main: str, settings: Mapping[str, object], stem: Path) -> tuple[list, Path]:
    file = programs.write_properties(stem.with_suffix(".properties"), settings)
    jvm = [*builds.brief_jvm(), "-Dlog4j2.level=WARN", "-cp", f"{kafka.jars('connect')}/*"]
    return ["java", *jvm, f"org.apache.kafka.connect.{main}", file], stem.with_suffix(".log")
