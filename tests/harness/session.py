"""One raw connection. Unlike a real client, it shows each response and never reconnects."""

import base64
import contextlib
import enum
import hashlib
import hmac
import secrets
import socket
import ssl
import struct
from collections.abc import Sequence
from typing import NamedTuple, Self

from harness.login import PLAIN, SHA_256, Login
from harness.raw import endpoint, frame


class Api(enum.IntEnum):
    PRODUCE = 0
    FETCH = 1
    METADATA = 3
    FIND_COORDINATOR = 10
    SASL_HANDSHAKE = 17
    API_VERSIONS = 18
    SASL_AUTHENTICATE = 36
    DESCRIBE_CLIENT_QUOTAS = 48
    ALTER_CLIENT_QUOTAS = 49


class ClosedError(AssertionError):
    """The broker ended the connection. To `eventually`, it means "not yet"."""


class Step(NamedTuple):
    """The response to a SaslAuthenticate."""

    code: int
    message: str | None
    data: bytes
    lifetime_ms: int


def text(value: str) -> bytes:
    return struct.pack(">h", len(value.encode())) + value.encode()


def array(items: Sequence[bytes]) -> bytes:
    return struct.pack(">i", len(items)) + b"".join(items)


class Answer:
    """Read from the front. Only for versions that are not flexible."""

    def __init__(self, body: bytes):
        self.rest = body

    def take(self, layout: str) -> tuple:
        values = struct.unpack_from(f">{layout}", self.rest)
        self.rest = self.rest[struct.calcsize(f">{layout}") :]
        return values

    def text(self) -> str | None:
        (size,) = self.take("h")
        return None if size < 0 else self.take(f"{size}s")[0].decode()

    def data(self) -> bytes:
        return self.take(f"{self.take('i')[0]}s")[0]

    def items(self) -> range:
        return range(self.take("i")[0])


class Session(contextlib.AbstractContextManager):
    """Connected, with TLS if the login has it, but without SASL until asked."""

    def __init__(self, login: Login, broker: int = 0, client_id: str = "session"):
        self.login, self._client_id = login, client_id
        host, port = endpoint(login.addresses[broker])
        self.socket = socket.create_connection((host, port), timeout=60)
        if login.ca:
            context = ssl.create_default_context(cafile=login.ca)
            # From Python 3.13 on, this would demand extensions that no Kafka client does.
            context.verify_flags &= ~ssl.VERIFY_X509_STRICT
            if login.certificate:
                context.load_cert_chain(login.certificate / "tls.pem")
            self.socket = context.wrap_socket(self.socket, server_hostname=host)

    def __exit__(self, *_) -> None:
        self.socket.close()

    def call(self, key: int, version: int, body: bytes) -> Answer:
        self.send(key, version, body)
        return self.receive()

    def send(self, key: int, version: int, body: bytes) -> None:
        header = struct.pack(">hhi", key, version, 1) + text(self._client_id)
        with _closing_noticed():
            self.socket.sendall(frame(header + body))

    def receive(self) -> Answer:
        return Answer(self._read(int.from_bytes(self._read(4)))[4:])

    def await_closed(self, timeout_s: float) -> None:
        self.socket.settimeout(timeout_s)
        with contextlib.suppress(ClosedError):
            self._read(1)
            raise AssertionError("the broker answered")

    def logged_in(self) -> Self:
        last = self.authenticate()[-1]
        assert last.code == 0, last
        return self

    def handshake(self) -> tuple[int, list[str]]:
        """The error code, and the mechanisms on offer."""
        answer = self.call(Api.SASL_HANDSHAKE, 1, text(self.login.mechanism))
        return answer.take("h")[0], [answer.text() for _ in answer.items()]

    def authenticate(self) -> list[Step]:
        """Returns the broker's responses, up to the first failure."""
        code, offered = self.handshake()
        assert code == 0, f"error {code}, with {offered} on offer"
        if self.login.mechanism == PLAIN:
            return [self.step(f"\0{self.login.user}\0{self.login.password}".encode())]
        return self._scram()

    def step(self, data: bytes) -> Step:
        answer = self.call(Api.SASL_AUTHENTICATE, 1, frame(data))
        return Step(answer.take("h")[0], answer.text(), answer.data(), answer.take("q")[0])

    def brokers(self) -> dict[int, str]:
        return self._metadata([])[0]

    def topic_error(self, topic: str) -> int:
        """Its error code in Metadata."""
        _brokers, answer = self._metadata([topic])
        _cluster_id = answer.text()
        _controller, _topics, code = answer.take("iih")
        return code

    def coordinator(self, group: str) -> tuple[int, str]:
        answer = self.call(Api.FIND_COORDINATOR, 0, text(group))
        code, broker = answer.take("hi")
        assert code == 0
        return broker, f"{answer.text()}:{answer.take('i')[0]}"

    def start_fetch(self, topic: str, wait_ms: int) -> None:
        """From the start of its first partition."""
        partition = struct.pack(">iqi", 0, 0, 1 << 20)
        head = struct.pack(">iiiib", -1, wait_ms, 1, 1 << 20, 0)
        self.send(Api.FETCH, 4, head + array([text(topic) + array([partition])]))

    def _metadata(self, topics: list[str]) -> tuple[dict[int, str], Answer]:
        answer = self.call(Api.METADATA, 4, array(list(map(text, topics))) + b"\0")
        _throttle_ms, brokers = answer.take("i"), {}
        for _ in answer.items():
            (broker,), host, (port,) = answer.take("i"), answer.text(), answer.take("i")
            brokers[broker], _rack = f"{host}:{port}", answer.text()
        return brokers, answer

    def _scram(self) -> list[Step]:
        """RFC 5802."""
        digest = "sha256" if self.login.mechanism == SHA_256 else "sha512"
        name = self.login.user.replace("=", "=3D").replace(",", "=2C")
        hello = f"n={name},r={secrets.token_hex(12)}".encode()
        first = self.step(b"n,," + hello)
        if first.code:
            return [first]
        challenge = attributes(first.data)
        salt, password = base64.b64decode(challenge["s"]), self.login.password.encode()
        salted = hashlib.pbkdf2_hmac(digest, password, salt, int(challenge["i"]))
        reply = f"c=biws,r={challenge['r']}".encode()
        transcript = b",".join([hello, first.data, reply])
        key = hmac.digest(salted, b"Client Key", digest)
        signature = hmac.digest(hashlib.new(digest, key).digest(), transcript, digest)
        proof = bytes(a ^ b for a, b in zip(key, signature, strict=True))
        return [first, self.step(reply + b",p=" + base64.b64encode(proof))]

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            with _closing_noticed():
                more = self.socket.recv(size - len(data))
            if not more:
                raise ClosedError("the broker closed the connection")
            data += more
        return data


def attributes(message: bytes) -> dict[str, str]:
    """Of a SCRAM message."""
    return dict(part.split("=", 1) for part in message.decode().split(","))


@contextlib.contextmanager
def _closing_noticed():
    try:
        yield
    except (ConnectionError, ssl.SSLError) as error:
        raise ClosedError(error) from error
