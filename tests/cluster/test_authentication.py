"""What a connection can do, and learn, before it has authenticated and after its user is gone."""

import base64
import contextlib
import dataclasses
import functools
import re
import socket
import struct
import time

import pytest
from confluent_kafka import KafkaError

from harness.certificates import Authority
from harness.login import PLAIN, SHA_256, SHA_512
from harness.process import kill_together
from harness.raw import endpoint
from harness.secured import SCRAM_TLS, password_of
from harness.session import Api, ClosedError, Session, attributes
from harness.waiting import eventually

MAX_UNAUTHENTICATED_BYTES = 16_000
PATIENCE_S = 10
# Shorter than any other reason that a connection has to end.
SOON_S = 5


def failure(login, broker: int = 0) -> tuple[dict[str, str], list[tuple[int, str | None]]]:
    """Returns SCRAM's challenge, if any, and each response's code and message."""
    with Session(login, broker) as session:
        steps = session.authenticate()
        session.await_closed(SOON_S)
    challenge = attributes(steps[0].data) if login.mechanism != PLAIN else {}
    assert (steps[-1].code, steps[-1].data) == (KafkaError.SASL_AUTHENTICATION_FAILED, b"")
    return challenge, [(step.code, step.message) for step in steps]


def test_removing_a_user_ends_its_connections_and_a_new_password_does_not(secured):
    listeners, access = secured.listeners, secured.access
    secured.admin.create_topic_on("alice-t", [[0]])
    for user in ("alice", "bob"):
        access.add_user(user, password_of(user))
        access.allow(user, "alice")
    with contextlib.ExitStack() as stack:

        def enter(user: str, mechanism: str, broker: int) -> Session:
            return stack.enter_context(Session(listeners.sasl(user, mechanism), broker)).logged_in()

        idle = [enter("alice", it, n) for n, it in enumerate([SHA_256, SHA_512, PLAIN])]
        parked, bystander = enter("alice", SHA_512, 0), enter("bob", SHA_512, 0)
        parked.start_fetch("alice-t", wait_ms=300_000)

        access.add_user("alice", "another")
        failure(listeners.sasl("alice"))
        assert [session.topic_error("alice-t") for session in idle] == [0, 0, 0]
        with pytest.raises(TimeoutError):
            parked.await_closed(0.2)

        access.remove_user("alice")
        for session in [parked, *idle]:
            session.await_closed(SOON_S)
        assert bystander.topic_error("alice-t") == 0
    failure(dataclasses.replace(listeners.sasl("alice"), password="another"))


def test_a_password_is_decoded_by_its_byte_order_mark(secured):
    def log_in(user: str) -> bool:
        with Session(secured.listeners.sasl(user), 0) as session:
            return session.authenticate()[-1].code == 0

    for encoding in ("utf-8-sig", "utf-16"):
        user = f"user-{encoding}"
        secured.set_password(user, password_of(user), encoding)
        eventually(f"a login by {user}", functools.partial(log_in, user))


def test_a_failure_does_not_tell_whether_the_user_exists(secured):
    listeners = secured.listeners
    secured.set_password("alice", "not the one that is tried")

    def salt(user: str, mechanism: str) -> bytes:
        (only,) = {failure(listeners.sasl(user, mechanism), n)[0]["s"] for n in range(3)}
        return base64.b64decode(only)

    def salts() -> list[bytes]:
        return [salt(it, how) for it in ("alice", "alicf", "nobody") for how in (SHA_256, SHA_512)]

    for mechanism in (SHA_256, SHA_512, PLAIN):
        (real, real_answers), (decoy, decoy_answers) = (
            failure(listeners.sasl(user, mechanism)) for user in ("alice", "nobody")
        )
        assert decoy_answers == real_answers
        assert decoy.get("i") == real.get("i")
        assert (list(decoy), len(decoy.get("r", ""))) == (list(real), len(real.get("r", "")))

    before = salts()
    assert len(set(before)) == len(before)
    # A number of 130 bits in base 36, as Kafka's tools make them.
    assert all(re.fullmatch(rb"[0-9a-z]{20,26}", it) for it in before), before
    secured.set_password("bob", "a change to other users")
    kill_together(secured.processes)
    secured.start()
    assert salts() == before


def test_an_unknown_user_looks_like_one_that_librdkafka_made(secured):
    secured.access.add_user("alice", "not the one that is tried")
    for mechanism in (SHA_256, SHA_512):
        logins = (secured.listeners.sasl(user, mechanism) for user in ("alice", "nobody"))
        real, decoy = (base64.b64decode(failure(login)[0]["s"]) for login in logins)
        assert len(decoy) == len(real)
        assert (real.isascii(), decoy.isascii()) == (False, False)


def test_plain_is_refused_without_tls(secured):
    secured.set_password("alice", password_of("alice"))
    with Session(secured.listeners.sasl("alice", PLAIN, tls=False)) as session:
        code, offered = session.handshake()
        assert (code, set(offered)) == (KafkaError.UNSUPPORTED_SASL_MECHANISM, {SHA_256, SHA_512})
        session.await_closed(SOON_S)
    with Session(secured.listeners.sasl("alice", PLAIN)) as session:
        assert session.logged_in().brokers()


def test_mutual_tls_takes_only_certificates_of_the_client_ca(secured, tmp_path):
    listeners = secured.listeners
    strangers = [Authority(tmp_path / "other"), listeners.server_ca]
    for certificate in [None, *(it.issue_user("admin") for it in strangers)]:
        with pytest.raises(ClosedError), Session(listeners.certified(certificate)) as session:
            session.brokers()
    with Session(listeners.admin) as session:
        assert session.brokers()


def test_unauthenticated_connections_are_closed(secured):
    listeners = secured.listeners
    secured.set_password("alice", password_of("alice"))
    clear, encrypted = listeners.sasl("alice", tls=False), listeners.sasl("alice")
    with contextlib.ExitStack() as stack:

        def connect(login) -> Session:
            return stack.enter_context(Session(login))

        began = time.monotonic()
        welcome = connect(encrypted).logged_in()
        silent = [connect(clear), connect(encrypted), connect(clear), connect(clear)]
        silent[2].socket.sendall(struct.pack(">ih", 100, Api.API_VERSIONS))
        assert silent[3].handshake()[0] == 0
        before_tls = socket.create_connection(endpoint(listeners.addresses[SCRAM_TLS][0]), 60)
        stack.enter_context(before_tls)
        chatty = connect(clear)

        for login in (clear, encrypted):
            oversized, eager = connect(login), connect(login)
            size = struct.pack(">ih", MAX_UNAUTHENTICATED_BYTES + 1, Api.SASL_HANDSHAKE)
            oversized.socket.sendall(size)
            oversized.await_closed(SOON_S)
            with pytest.raises(ClosedError):
                eager.brokers()

        def is_cut_off() -> bool:
            try:
                chatty.call(Api.API_VERSIONS, 0, b"")
            except ClosedError:
                return True
            return False

        eventually("the end of one that only asks for versions", is_cut_off, PATIENCE_S + SOON_S)
        for session in silent:
            session.await_closed(PATIENCE_S + SOON_S)
        assert time.monotonic() - began >= PATIENCE_S
        assert before_tls.recv(1) == b""
        # An authenticated client is held to neither limit.
        assert welcome.topic_error("x" * 2 * MAX_UNAUTHENTICATED_BYTES) != 0
