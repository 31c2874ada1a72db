"""KIP-368: a session is renewed on its connection, among the records, or else it ends."""

import contextlib
import dataclasses
import struct
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import ports
from harness.relay import Relay
from harness.secured import SCRAM
from harness.session import Answer, Api, ClosedError, Session
from harness.waiting import eventually
from interop import brokers, clients
from interop.secured import USER, SecuredStage, admit, records

LIFETIME_MS = 2000
PAUSE_MS = 20
STORED, RECORDS = records(3 * LIFETIME_MS // PAUSE_MS)
RELAY = ports.address()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder, settings = tmp_path_factory.mktemp("brief"), {"connections.max.reauth.ms": LIFETIME_MS}
    unstarted = brokers.unstarted_secured(folder, USER, 1, settings, {SCRAM: [RELAY]})
    with contextlib.closing(unstarted) as cluster:
        cluster.start()
        admit(cluster)
        yield cluster


def requests_in(sent: bytes) -> Iterator[tuple[str, int]]:
    """The client id and the API of each whole one."""
    stream = Answer(sent)
    with contextlib.suppress(struct.error):
        while stream.rest:
            request = Answer(stream.data())
            key, _version, _number = request.take("hhi")
            yield request.text(), key


def renewed_among(key: Api, relay: Relay) -> set[str]:
    """The client ids that sent such a request, a handshake, and another, on one connection."""
    found = set()
    for sent in relay.sent:
        requests = list(requests_in(bytes(sent)))
        keys = [it for _, it in requests]
        places = [n for n, it in enumerate(keys) if it == key]
        if places and Api.SASL_HANDSHAKE in keys[places[0] : places[-1]]:
            found.add(requests[0][0])
    return found


def test_clients_renew_their_sessions_under_traffic(cluster, tmp_path):
    direct = cluster.listeners.sasl(USER, tls=False)
    login = dataclasses.replace(direct, addresses=[RELAY])
    with Relay(RELAY, direct.bootstrap) as relay, SecuredStage(cluster, tmp_path) as stage:
        topics = {client: stage.topic(USER) for client in clients.WITH_REAUTHENTICATION}
        drivers = {client: stage.driver(client, login) for client in topics}
        groups = {it: stage.consume(it, login, topics[it]) for it in topics}

        def produce(client) -> None:
            fields = {"topic": topics[client], "codec": "none", "records": RECORDS}
            drivers[client]("produce", **fields, pause_ms=PAUSE_MS)

        with ThreadPoolExecutor(len(topics)) as threads:
            list(threads.map(produce, topics))
        for client, topic in topics.items():
            groups[client].await_read(topic, {0: STORED})
        # Each library has a default client id of its own.
        assert len(renewed_among(Api.PRODUCE, relay)) == len(topics)
        consumers = {f"{client}-0" for client in topics}
        eventually("all consumers to renew", lambda: renewed_among(Api.FETCH, relay) == consumers)


def test_a_session_that_is_not_renewed_is_closed(cluster):
    login = cluster.listeners.sasl(USER)
    with Session(login) as lapsing, Session(login) as renewing:
        for session in (lapsing, renewing):
            last = session.authenticate()[-1]
            assert last.code == 0
            assert 0 < last.lifetime_ms <= LIFETIME_MS
            assert session.brokers()
        time.sleep(LIFETIME_MS / 1000 + 0.1)
        # An idle client renews only when it next has something to send.
        assert renewing.logged_in().brokers()
        with pytest.raises(ClosedError):
            lapsing.brokers()
