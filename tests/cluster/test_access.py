"""Users, ACLs and quotas last, and what is done with them is logged."""

import base64
import contextlib
import dataclasses
import shutil

import pytest
from confluent_kafka import Consumer, KafkaError, KafkaException, Producer

from harness import clients
from harness.access import Access
from harness.admin import Admin
from harness.login import PLAIN, SHA_256, SHA_512
from harness.process import kill_together
from harness.secured import password_of
from harness.session import Session
from harness.waiting import eventually
from harness.writer import Writer

DENIED = KafkaError.TOPIC_AUTHORIZATION_FAILED
HOSTILE = "\nFORGED line\r\x1b[31m\x07\x9b\u2028"


def logs(cluster) -> str:
    return "".join(process.log.read_bytes().decode() for process in cluster.processes)


def await_line(cluster, *words: str) -> None:
    def found() -> bool:
        return any(all(it in line for it in words) for line in logs(cluster).split("\n"))

    eventually(f"a log line with {words}", found, 15)


@pytest.fixture
def verbose(unstarted_secured):
    for process in unstarted_secured.processes:
        process.command.append("--log-level=trace")
    unstarted_secured.start()
    return unstarted_secured


def test_they_survive_a_restart_of_everything_and_the_loss_of_the_store(secured, tmp_path):
    listeners, access = secured.listeners, secured.access
    for topic in ("alice-t", "bob-t"):
        secured.admin.create_topic(topic, 1)
    secured.set_password("alice", password_of("alice"))
    for user in ("bob", "gone"):
        access.add_user(user, password_of(user))
        access.allow(user, user)
    access.allow("alice", "alice")
    access.remove_user("gone")
    access.revoke("gone")
    access.set_quota("user", "alice", 1000_000)
    access.set_quota("client-id", "app", 2000_000)
    acls, quotas = access.acls(), access.quotas()
    assert (len(acls), set(quotas)) == (4, {("user", "alice"), ("client-id", "app")})

    def check(users: set[str]) -> None:
        assert (access.users(), access.acls(), access.quotas()) == (users, acls, quotas)
        for broker, mechanism in enumerate([SHA_256, SHA_512, PLAIN]):
            with Session(listeners.sasl("alice", mechanism), broker).logged_in() as alice:
                assert [alice.topic_error(it) for it in ("alice-t", "bob-t")] == [0, DENIED]
            with Session(listeners.sasl("gone", mechanism), broker) as gone:
                assert gone.authenticate()[-1].code == KafkaError.SASL_AUTHENTICATION_FAILED
            with Session(listeners.anonymous(), broker) as anonymous:
                assert anonymous.topic_error("alice-t") == DENIED

    kill_together(secured.processes)
    secured.start()
    check({"alice", "bob"})

    kill_together(secured.processes)
    shutil.rmtree(tmp_path / "coordinator")
    secured.start()
    # Only a coordinator that has taken the brokers' copy can add to it.
    secured.admin.await_in_sync("alice-t")
    access.add_user("carol", password_of("carol"))
    check({"alice", "bob", "carol"})


def test_denials_and_changes_are_logged_with_the_principal_and_without_secrets(verbose):
    listeners, access = verbose.listeners, verbose.access
    verbose.admin.create_topic("ledger", 1)
    verbose.set_password("alice", password_of("alice"))
    access.add_user("bob", password_of("bob"))
    access.allow("dora", "lent")
    access.set_quota("client-id", "greedy", 1000)
    await_line(verbose, "changed", "alice")
    for subject in ("ledger", "bob", "dora", "greedy"):
        await_line(verbose, "changed", "principal=", "admin", subject)

    alice = listeners.sasl("alice", PLAIN)
    with pytest.raises(KafkaException, match="TOPIC_AUTHORIZATION_FAILED"):
        Writer(alice.bootstrap, "ledger", alice.librdkafka()).write(b"forged")
    await_line(verbose, "denied", "principal=", "alice", "ledger")
    bob = listeners.sasl("bob", SHA_256)
    with pytest.raises(KafkaException, match="CLUSTER_AUTHORIZATION_FAILED"):
        Access(bob).add_user("mallory", password_of("mallory"))
    await_line(verbose, "denied", "principal=", "bob")
    with Session(listeners.anonymous()) as session:
        assert session.topic_error("ledger") == DENIED
    await_line(verbose, "denied", "principal=", "ANONYMOUS", "ledger")

    for user, mechanism in (("eve", PLAIN), ("trudy", SHA_512)):
        with Session(listeners.sasl(user, mechanism)) as session:
            assert session.authenticate()[-1].code == KafkaError.SASL_AUTHENTICATION_FAILED
        await_line(verbose, "authentication failed", "principal=", user)
    with Session(alice) as session:
        session.handshake()
        malformed = session.step(password_of("alice").encode())
        assert malformed.code != 0
        assert password_of("") not in malformed.message

    stem = password_of("").encode()
    key = (listeners.tls / "tls.key").read_text().splitlines()[1]
    # As text, and as the ways in which bytes get printed.
    for secret in (stem.decode(), stem.hex(), str(list(stem))[1:-1], key):
        assert secret not in logs(verbose)
    assert base64.b64encode(stem[:9]).decode() not in logs(verbose)


def test_text_from_clients_never_reaches_a_log_raw(verbose):
    listeners, access = verbose.listeners, verbose.access
    verbose.admin.create_topic("t", 1)
    admin = listeners.admin.librdkafka() | {"client.id": f"client{HOSTILE}"}
    Writer(verbose.bootstrap, "t", admin).write(b"one")
    user = f"user{HOSTILE}"
    for mechanism in (SHA_512, PLAIN):
        with Session(listeners.sasl(user, mechanism), client_id=HOSTILE) as session:
            assert session.authenticate()[-1].code != 0
    await_line(verbose, "authentication failed", "user", "FORGED")
    access.set_quota("client-id", f"limited{HOSTILE}", 1000_000)
    await_line(verbose, "changed", "limited", "FORGED")
    access.allow("alice", f"prefix{HOSTILE}")
    await_line(verbose, "changed", "prefix", "FORGED")
    named = listeners.certified(listeners.client_ca.issue_user("named\nFORGED\x1b[31m"))
    with Session(named) as session:
        assert session.topic_error(f"topic{HOSTILE}") != 0
        assert session.topic_error("t") == DENIED
    await_line(verbose, "denied", "named", "FORGED")
    with Session(dataclasses.replace(listeners.sasl("x"), mechanism=HOSTILE)) as session:
        assert session.handshake()[0] == KafkaError.UNSUPPORTED_SASL_MECHANISM

    anonymous = listeners.anonymous().librdkafka() | {"client.id": f"client{HOSTILE}"}
    group, transactional = {"group.id": f"group{HOSTILE}"}, {"transactional.id": f"txn{HOSTILE}"}
    with pytest.raises(KafkaException, match="GROUP_AUTHORIZATION_FAILED"):
        Admin(anonymous["bootstrap.servers"], anonymous).group_offsets(group["group.id"], "t")
    await_line(verbose, "denied", "group", "FORGED")
    with pytest.raises(KafkaException, match="TRANSACTIONAL_ID_AUTHORIZATION_FAILED"):
        Producer(clients.settings("", anonymous | transactional)).init_transactions(30)
    await_line(verbose, "denied", "txn", "FORGED")

    # Where they are allowed, the ids reach the groups' and the transactions' own log lines.
    for protocol in ("classic", "consumer"):
        settings = {"group.protocol": protocol, "auto.offset.reset": "earliest"}
        settings["group.id"] = f"{protocol}{HOSTILE}"
        with contextlib.closing(Consumer(clients.settings("", admin | settings))) as consumer:
            consumer.subscribe(["t"])
            assert consumer.poll(60).value() == b"one"
        await_line(verbose, "joins", protocol, "FORGED")
    for _ in range(2):
        producer = Producer(clients.settings("", admin | transactional))
        producer.init_transactions(60)
        producer.begin_transaction()
        producer.produce("t", b"fenced by the next")
        assert producer.flush(60) == 0

    text = logs(verbose)
    assert not [line for line in text.split("\n") if line.startswith("FORGED")]
    assert not set(text) & set("\r\x1b\x07\x9b\u2028")
