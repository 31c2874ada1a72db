"""Prometheus and Burrow on loopback."""

import json
import urllib.parse
from collections.abc import Mapping
from pathlib import Path

import yaml

from harness import paths, ports
from harness.metrics import get
from harness.needs import need_program
from harness.process import Process

FILES = paths.ROOT / "charts" / "millrace" / "files"
_POD_LABEL = "__meta_kubernetes_pod_label_"


def shipped(kind: str) -> dict:
    """The spec of that kind in deploy/monitoring.yaml."""
    objects = yaml.safe_load_all((paths.ROOT / "deploy" / "monitoring.yaml").read_text())
    return next(it["spec"] for it in objects if it and it["kind"] == kind)


class Prometheus(Process):
    """With the shipped rules. It takes the targets for pods, and relabels them as shipped."""

    NAMESPACE, CLUSTER = "shop", "events"

    def __init__(self, folder: Path, components: Mapping[str, str]):
        """`components` says what listens at each address."""
        need_program("prometheus")
        (endpoint,) = shipped("PodMonitor")["podMetricsEndpoints"]
        renamed = {"sourceLabels": "source_labels", "targetLabel": "target_label"}
        job = {
            "job_name": "millrace",
            "static_configs": [self._pod(*it) for it in components.items()],
            "relabel_configs": [
                {renamed.get(key, key): value for key, value in step.items()}
                for step in endpoint["relabelings"]
            ],
        }
        rules, config = folder / "rules.yaml", folder / "prometheus.yaml"
        rules.write_text(yaml.safe_dump(shipped("PrometheusRule")))
        pace = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        config.write_text(
            yaml.safe_dump({"global": pace, "rule_files": [str(rules)], "scrape_configs": [job]})
        )
        self.address = ports.address()
        flags = [f"--config.file={config}", f"--web.listen-address={self.address}"]
        flags.append(f"--storage.tsdb.path={folder / 'prometheus'}")
        super().__init__(["prometheus", *flags], folder / "prometheus.log")

    def ask(self, path: str, **parameters: str):
        url = f"http://{self.address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        return json.loads(get(url))["data"]

    def query(self, expression: str) -> list[tuple[dict[str, str], float]]:
        found = self.ask("query", query=expression)["result"]
        return [(it["metric"], float(it["value"][1])) for it in found]

    def value(self, expression: str) -> float:
        found = self.query(expression)
        assert len(found) == 1, f"{expression}: {found}"
        return found[0][1]

    def alerts(self) -> dict[str, str]:
        """The summaries of those that fire, or will if their cause lasts."""
        found = self.ask("alerts")["alerts"]
        return {it["labels"]["alertname"]: it["annotations"]["summary"] for it in found}

    def _pod(self, address: str, component: str) -> dict:
        labels = {"namespace": self.NAMESPACE, "pod": f"{component}-{address.split(':')[1]}"}
        labels[f"{_POD_LABEL}app_kubernetes_io_component"] = component
        if component != "operator":
            labels[f"{_POD_LABEL}millrace_dev_cluster"] = self.CLUSTER
        return {"targets": [address], "labels": labels}


class Burrow(Process):
    """It needs ZooKeeper only to send notifications, and with the root path `/` starts without."""

    def __init__(self, folder: Path, brokers: list[str]):
        need_program("Burrow")
        self.address = ports.address()
        kafka = {"class-name": "kafka", "servers": brokers, "client-profile": "any"}
        config = {
            "general": {"pidfile": str(folder / "burrow.pid")},
            "logging": {"level": "debug"},
            "zookeeper": {"servers": [ports.address()], "root-path": "/"},
            "client-profile": {"any": {"kafka-version": "2.0.0"}},
            "cluster": {"ours": kafka | {"topic-refresh": 1, "offset-refresh": 1}},
            "consumer": {"ours": kafka | {"cluster": "ours"}},
            "evaluator": {"default": {"class-name": "caching", "expire-cache": 1}},
            "httpserver": {"default": {"address": self.address}},
        }
        (folder / "burrow.json").write_text(json.dumps(config))
        super().__init__(["Burrow", "--config-dir", folder], folder / "burrow.log")

    def end_offsets(self, topic: str) -> dict[int, int]:
        """From its log: it crashes if asked about a topic that it knows only in part."""
        whole_lines = self.output().split("\n")[:-1]
        entries = [json.loads(it) for it in whole_lines if "StorageSetBrokerOffset" in it]
        stored = [it for it in entries if (it["msg"], it["topic"]) == ("ok", topic)]
        return {it["partition"]: it["offset"] for it in stored}

    def lag(self, group: str) -> dict:
        answer = get(f"http://{self.address}/v3/kafka/ours/consumer/{group}/lag")
        return json.loads(answer)["status"]
