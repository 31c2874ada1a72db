"""Each client, and Kafka's tools, by every mechanism."""

import contextlib
import dataclasses
import functools
import re

import pytest

from harness import programs
from harness.login import PLAIN, SHA_256, SHA_512, Login
from harness.secured import password_of
from harness.session import Session
from harness.waiting import eventually
from interop import brokers, clients, tools
from interop.driver import Refused
from interop.secured import USER, SecuredStage, admit, records

ACLS = "org.apache.kafka.tools.AclCommand"
CONFIGS = "kafka.admin.ConfigCommand"
STORED, RECORDS = records(20)
TOPIC_AUTHORIZATION_FAILED, SASL_AUTHENTICATION_FAILED = 29, 58


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("secured")
    with contextlib.closing(brokers.unstarted_secured(folder, USER, size=3)) as cluster:
        cluster.start()
        admit(cluster)
        yield cluster


@pytest.fixture(scope="module")
def logins(cluster) -> list[Login]:
    listeners = cluster.listeners
    certified = listeners.certified(listeners.client_ca.issue_user(USER))
    return [
        dataclasses.replace(listeners.anonymous(), user="ANONYMOUS"),
        dataclasses.replace(certified, user=USER),
        *(listeners.sasl(USER, mechanism, tls=False) for mechanism in (SHA_256, SHA_512)),
        *(listeners.sasl(USER, mechanism) for mechanism in (SHA_256, SHA_512, PLAIN)),
    ]


@pytest.fixture
def stage(cluster, tmp_path):
    with SecuredStage(cluster, tmp_path) as stage:
        yield stage


@pytest.fixture
def tool(stage):
    settings = stage.listeners.admin.java()
    properties = programs.write_properties(stage.folder / "admin.properties", settings)

    def run(main_class: str, arguments: str) -> str:
        return tools.run(stage, main_class, f"--command-config {properties} {arguments}")

    return run


@clients.each(clients.ALL)
def test_every_mechanism_produces_and_consumes_in_a_group(stage, logins, client):
    """Each topic and group is open to one principal, so success also shows who the client was."""
    driver, groups = stage.driver(client), {}
    for login in logins:
        topic = stage.topic(login.user)
        driver("produce", login, topic=topic, codec="none", records=RECORDS)
        groups[topic] = stage.consume(client, login, topic)
    for topic, group in groups.items():
        group.await_read(topic, {0: STORED})
    for topic, group in groups.items():
        group.stop(*group.live)
        group.await_committed(topic, {0: STORED})


@clients.each(clients.ALL)
def test_a_wrong_password_fails_and_so_does_the_topic_of_another(stage, logins, client):
    ours, theirs = stage.topic(USER), stage.topic("bob")
    driver = stage.driver(client)
    produce = functools.partial(driver, "produce", codec="none", records=RECORDS[:1])
    # Whichever gives up at once: the other waits out a timeout first.
    is_librdkafka = client in (clients.CONFLUENT, clients.KCAT)
    attempt = (
        functools.partial(produce, topic=ours)
        if is_librdkafka
        else functools.partial(driver, "topics")
    )
    for login in (it for it in logins if it.mechanism and it.ca):
        with pytest.raises(Refused, match=r"(?i)authentication.failed"):
            attempt(dataclasses.replace(login, password="a-wrong-one"))
    with pytest.raises(Refused, match=r"(?i)topic.?authorization|not authorized to access topics"):
        produce(logins[-1], topic=theirs)
    assert [stage.cluster.admin.end_offsets(topic) for topic in (ours, theirs)] == [[0], [0]]


def test_kafka_acls(stage, tool):
    topic = stage.topic("lent")
    rule = f"--allow-principal User:{USER} --operation Read --topic {topic}"
    with Session(stage.listeners.sasl(USER)).logged_in() as session:
        assert session.topic_error(topic) == TOPIC_AUTHORIZATION_FAILED
        tool(ACLS, f"--add {rule}")
        eventually("the topic to show", lambda: session.topic_error(topic) == 0)
        listed = tool(ACLS, f"--list --topic {topic}")
        assert re.findall(r"\(principal=.*\)", listed) == [
            f"(principal=User:{USER}, host=*, operation=READ, permissionType=ALLOW)"
        ]
        tool(ACLS, f"--remove --force {rule}")
        eventually("it to hide", lambda: session.topic_error(topic) == TOPIC_AUTHORIZATION_FAILED)


def test_kafka_configs_for_users(stage, tool):
    def outcome(mechanism: str) -> int:
        with Session(stage.listeners.sasl("carol", mechanism)) as session:
            return session.authenticate()[-1].code

    carol = "--entity-type users --entity-name carol"
    credential = f"{SHA_512}=[iterations=8192,password={password_of('carol')}]"
    tool(CONFIGS, f"{carol} --alter --add-config {credential}")
    eventually("the password to work", lambda: outcome(SHA_512) == 0)
    assert outcome(SHA_256) == SASL_AUTHENTICATION_FAILED
    tool(CONFIGS, f"{carol} --alter --add-config producer_byte_rate=1048576")
    described = tool(CONFIGS, f"{carol} --describe")
    assert f"'carol' are {SHA_512}=iterations=8192" in described
    assert "'carol' are producer_byte_rate=1048576.0" in described
    tool(CONFIGS, f"{carol} --alter --delete-config {SHA_512}")
    eventually("it to fail", lambda: outcome(SHA_512) == SASL_AUTHENTICATION_FAILED)


def test_kafka_configs_for_client_ids(stage, tool):
    def quota() -> dict | None:
        return stage.cluster.access.quotas().get(("client-id", "greedy"))

    greedy = "--entity-type clients --entity-name greedy"
    tool(CONFIGS, f"{greedy} --alter --add-config consumer_byte_rate=4096")
    eventually("the quota", lambda: quota() == {"consumer_byte_rate": 4096})
    tool(CONFIGS, f"{greedy} --alter --delete-config consumer_byte_rate")
    eventually("no quota", lambda: quota() is None)
