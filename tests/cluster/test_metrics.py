"""The metrics, the alerts and the dashboard under a real Prometheus, and the logs."""

import contextlib
import json
import re

import pytest
import yaml
from confluent_kafka import Consumer, Producer, TopicPartition

from harness import clients, paths, ports, programs
from harness.certificates import Authority
from harness.commands import Commands
from harness.metrics import Page
from harness.millrace import ProcessCluster, command_line
from harness.mirror import Mirror
from harness.monitors import FILES, Prometheus, shipped
from harness.needs import need_program
from harness.process import Process
from harness.waiting import eventually, throughout

RULES = [rule for group in shipped("PrometheusRule")["groups"] for rule in group["rules"]]
DASHBOARD = json.loads((FILES / "dashboard.json").read_text())
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]
VARIABLES = {
    "$namespace": Prometheus.NAMESPACE,
    "$cluster": Prometheus.CLUSTER,
    "$group": ".*",
    "$__rate_interval": "1m",
}
# These depend on the machine's disk and load, and on an operator that has an API server.
CIRCUMSTANTIAL = {"MillraceVolumeFillingUp", "MillraceWritesSlow", "MillraceNoActiveOperator"}
RECORDS, SIZE = 600, 100
# Only a cluster with a bucket has these metrics.
BUCKET_METRIC = re.compile(r"millrace_(object_storage|backup|restoring)_")


def promtool(*arguments: object, stdin: str = "") -> None:
    need_program("promtool")
    programs.output(["promtool", *arguments], stdin, timeout_s=120)


def test_promtool_accepts_the_rules_and_their_scenarios():
    promtool("check", "rules", FILES / "alerts.yaml")
    promtool("test", "rules", paths.ROOT / "tests" / "cluster" / "alerts.yaml")
    assert yaml.safe_load((FILES / "alerts.yaml").read_text()) == shipped("PrometheusRule")


def test_each_alert_links_to_its_own_entry_in_the_runbook():
    runbook = (paths.ROOT / "docs" / "runbook.md").read_text()
    assert re.findall(r"^### (.*)", runbook, re.MULTILINE) == [rule["alert"] for rule in RULES]
    for rule in RULES:
        assert rule["annotations"]["runbook_url"] == f"docs/runbook.md#{rule['alert'].lower()}"


@pytest.fixture
def operator(tmp_path):
    """The address of one that stands by, since nothing listens where its API server should."""
    config = {
        "current-context": "it",
        "contexts": [{"name": "it", "context": {"cluster": "it"}}],
        "clusters": [{"name": "it", "cluster": {"server": f"http://{ports.address()}"}}],
    }
    (tmp_path / "kubeconfig").write_text(json.dumps(config))
    address = ports.address()
    command = command_line("operator", {"metrics-listen": address})
    command = ["env", f"KUBECONFIG={tmp_path / 'kubeconfig'}", *command]
    with contextlib.closing(Process(command, tmp_path / "operator.log")) as process:
        process.start()
        yield address


@pytest.fixture
def source(tmp_path):
    """An empty cluster to mirror, which gives the mirrors' alert its series."""
    (tmp_path / "source").mkdir()
    with contextlib.closing(ProcessCluster(tmp_path / "source", 1)) as source:
        source.start()
        yield source


def test_prometheus_follows_a_cluster_into_trouble_and_out(unstarted, operator, source, tmp_path):
    cluster = unstarted
    coordinator, *brokers = cluster.serve_metrics()
    certificate = Authority(tmp_path / "ca").issue_listener()
    for number, address in enumerate(cluster.addresses):
        secure = f"name=tls,listen={ports.address()},tls={certificate}"
        cluster.replace_listeners(number, [f"name=plain,listen={address}", secure])
    components = dict.fromkeys(brokers, "broker")
    components |= {coordinator: "coordinator", operator: "operator"}
    with contextlib.closing(Prometheus(tmp_path, components)) as prometheus:
        prometheus.start()
        cluster.start()
        cluster.admin.create_topic("t", 6)
        cluster.admin.create_topic_on("pair", [[2, 1]])
        cluster.admin.set_config("pair", "min.insync.replicas", 2)
        cluster.admin.create_topic_on("lone", [[2]])
        write_and_read(cluster)
        Mirror(cluster, source.bootstrap, tmp_path).apply()

        prometheus.wait_until("it scraped all", lambda: prometheus.value("sum(up)") == 5)
        for address in components:
            promtool("check", "metrics", stdin=Page(address).text)
        eventually("the traffic to show", lambda: counts_the_traffic(prometheus, cluster))
        eventually("every query to find its series", lambda: answers_every_query(prometheus))
        eventually("every variable to find its values", lambda: fills_the_variables(prometheus))

        def alerts() -> dict[str, str]:
            found = prometheus.alerts().items()
            return {name: text for name, text in found if name not in CIRCUMSTANTIAL}

        eventually("no alert", lambda: not alerts())
        assert "MillraceNoActiveOperator" in prometheus.alerts()

        led = sum(it.leader == 2 for it in cluster.admin.partitions("t"))
        cluster.brokers[2].kill()
        expected = {
            "MillraceBrokerDown": "shop/events lacks 1 of its brokers.",
            "MillracePartitionsOffline": "1 partitions of shop/events have no leader.",
            "MillraceTooFewReplicasInSync": (
                "1 partitions of shop/events reject writes with acks=all."
            ),
            "MillraceTargetDown": f"The broker at {brokers[2]} cannot be scraped.",
        }

        def tell_of_the_loss() -> bool:
            found = alerts()
            assert found.pop("MillraceUnderReplicated", None)
            assert found == expected
            return True

        eventually("the alerts to tell of the loss", tell_of_the_loss)
        assert prometheus.value("millrace_coordinator_broker_deaths_total") == 1
        assert prometheus.value("millrace_coordinator_leader_elections_total") > led
        assert prometheus.value("millrace_coordinator_in_sync_shrinks_total") >= 7

        assert [it.name() for it in write(cluster, "pair", 1)] == ["NOT_ENOUGH_REPLICAS"]
        eventually("the refusal to show", lambda: "MillraceWritesFailing" in alerts())
        cluster.brokers[2].start()
        # The broker had the only replica of a partition when it was killed.
        eventually("a possible loss to show", lambda: "MillraceRecordsPossiblyLost" in alerts())
        ids = [loss["id"] for loss in cluster.status()["losses"]]
        Commands(f"--coordinator={cluster.coordinator_address}")("cluster acknowledge-loss", *ids)
        eventually("the loss to be over", lambda: alerts().keys() == {"MillraceWritesFailing"})
        cluster.coordinator.kill()
        eventually("the coordinator's end", lambda: "MillraceNoActiveCoordinator" in alerts())
        groups = prometheus.ask("rules")["groups"]
        assert {rule["health"] for group in groups for rule in group["rules"]} == {"ok"}


def test_prometheus_follows_a_bucket_into_trouble_and_out(site, tmp_path):
    cluster = site.unstarted()
    components = dict(zip(cluster.metrics, ("coordinator", "broker"), strict=True))
    with contextlib.closing(Prometheus(tmp_path, components)) as prometheus:
        prometheus.start()
        cluster.start()
        cluster.fill("t")
        cluster.await_backup()
        history = 'millrace_object_storage_size_bytes{kind="history"}'
        eventually("the history to show", lambda: prometheus.value(history) > 1 << 20)
        for address in components:
            promtool("check", "metrics", stdin=Page(address).text)

        away = site.bucket.rename(tmp_path / "away")
        site.bucket.touch()
        alert = "MillraceObjectStorageProblem"
        eventually("the problem to show", lambda: alert in prometheus.alerts(), 120)
        eventually("every query's series", lambda: answers_every_query(prometheus, of_bucket=True))
        assert prometheus.value("sum(millrace_object_storage_errors_total)") > 0

        site.bucket.unlink()
        away.rename(site.bucket)
        eventually("the problem to end", lambda: alert not in prometheus.alerts(), 120)
        assert {it["health"] for g in prometheus.ask("rules")["groups"] for it in g["rules"]} == {
            "ok"
        }


def write(cluster, topic: str, count: int) -> list:
    """Returns the errors."""
    producer, outcomes = Producer(clients.settings(cluster.bootstrap, {"retries": 0})), []
    partitions = len(cluster.admin.partitions(topic))
    for n in range(count):
        producer.produce(
            topic,
            b"x" * SIZE,
            partition=n % partitions,
            on_delivery=lambda e, _: outcomes.append(e),
        )
    assert producer.flush(60) == 0
    return [error for error in outcomes if error]


def write_and_read(cluster) -> None:
    cluster.admin.await_in_sync("t")
    assert write(cluster, "t", RECORDS) == []
    settings = {"group.id": "g", "enable.auto.commit": False}
    with contextlib.closing(Consumer(clients.settings(cluster.bootstrap, settings))) as consumer:
        consumer.assign([TopicPartition("t", n, 0) for n in range(6)])
        assert len(consumer.consume(RECORDS, 60)) == RECORDS
    cluster.admin.commit_offsets("g", "t", [RECORDS // 6] * 6)


def counts_the_traffic(prometheus: Prometheus, cluster) -> bool:
    def total(name: str, labels: str = 'topic="t"') -> float:
        return prometheus.value(f"sum(millrace_broker_{name}{{{labels}}})")

    stored = cluster.stored_bytes(0, cluster.admin.topic_id("t"))
    assert stored > RECORDS * SIZE
    assert total("produced_records_total") == RECORDS
    assert total("produced_bytes_total") == total("fetched_bytes_total") == stored
    assert total("log_size_bytes") == 3 * stored
    sent = total("replication_bytes_total", 'direction="sent"')
    assert sent == total("replication_bytes_total", 'direction="received"') >= 2 * stored
    assert total("request_duration_seconds_bucket", 'api="Produce",le="+Inf"') >= 3
    assert total("leaders", "") == prometheus.value("millrace_coordinator_partitions") == 58
    return True


def filled(text: str) -> str:
    return re.sub(r"\$\w+", lambda it: VARIABLES[it[0]], text)


def fills_the_variables(prometheus: Prometheus) -> bool:
    for variable in DASHBOARD["templating"]["list"][1:]:
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        assert any(label in labels for labels, _ in prometheus.query(filled(selector))), variable
    return True


def answers_every_query(prometheus: Prometheus, of_bucket: bool = False) -> bool:
    """Checks either the queries that need a bucket, or all the others."""

    def is_chosen(query: dict) -> bool:
        return bool(BUCKET_METRIC.search(query["expr"])) == of_bucket

    for target in filter(is_chosen, TARGETS):
        found = prometheus.query(filled(target["expr"]))
        assert found, target
        assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= found[0][0].keys(), target

    # An alert's query is empty while all is well, and an `or` hides a side that always is.
    for expression in (filled(it["expr"]) for it in filter(is_chosen, RULES + TARGETS)):
        labels = set()
        for name in set(re.findall(r"\b(?:up|millrace_\w+|process_\w+)\b", expression)):
            if name not in ("millrace_cluster", "millrace_component"):
                found = prometheus.query(name)
                assert found, f"no {name}, for {expression}"
                labels.update(*(it for it, _ in found))
        assert labels, f"no metric in {expression}"
        grouped = ", ".join(re.findall(r"(?:by|on|ignoring) \((.*?)\)", expression))
        matched = re.findall(r'(\w+)(?:=|!=|=~)"', expression)
        assert {*re.findall(r"\w+", grouped), *matched} <= labels, expression
    return True


def test_logs_can_be_json_and_are_quiet_while_all_is_well(unstarted):
    cluster = unstarted
    addresses = cluster.serve_metrics()
    for process in cluster.processes:
        process.command.append("--log-format=json")
    cluster.start()
    cluster.admin.create_topic("t", 6)
    write_and_read(cluster)
    cluster.admin.await_in_sync("__consumer_offsets")

    def logs() -> list[list[dict]]:
        return [list(map(json.loads, it.output().splitlines())) for it in cluster.processes]

    before = logs()
    events = [event for log in before for event in log]
    assert all({"timestamp", "level", "message"} <= event.keys() for event in events)
    assert {it["broker"] for it in events if it["message"] == "in sync and ready"} == set("012")

    def is_quiet() -> bool:
        write_and_read(cluster)
        assert Page(*addresses).total("millrace_broker_ready") == 3
        assert logs() == before
        return True

    throughout("nothing is logged", is_quiet, 3)
