"""Clients that ask too much leave the others served, by a broker with 1 GiB of address space."""

import contextlib
import resource
import socket
import struct
import sys

import pytest
from confluent_kafka import KafkaError

from harness.millrace import ProcessCluster
from harness.raw import answer, endpoint, produce, request
from harness.reader import read_all
from harness.waiting import eventually
from harness.writer import Writer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs prlimit")

MIB = 1 << 20
PRODUCE, FETCH, METADATA, API_VERSIONS = 0, 1, 3, 18
# Large enough to need a share of both budgets.
VALUE = b"v" * 900_000


class Capped:
    """One broker, with the topic "s"."""

    def __init__(self, cluster: ProcessCluster, sockets: contextlib.ExitStack):
        self.cluster, self.broker, self._sockets = cluster, cluster.brokers[0], sockets
        self._writer = Writer(cluster.bootstrap, "s")
        self._written = 0

    def connect(self, data: bytes = b"") -> socket.socket:
        connection = socket.create_connection(endpoint(self.cluster.bootstrap), timeout=60)
        self._sockets.enter_context(connection)
        connection.sendall(data)
        return connection

    def write(self) -> None:
        assert self._writer.write(VALUE) == self._written
        self._written += 1

    def assert_serves(self) -> None:
        self.write()
        read = read_all(self.cluster.bootstrap, "s")[0]
        assert [record.value == VALUE for record in read] == [True] * self._written

    def await_log(self, words: str) -> None:
        self.broker.wait_until(f"it logged {words!r}", lambda: words in self.broker.output())


@pytest.fixture
def open_files():
    return 8192


@pytest.fixture
def capped(tmp_path, open_files):
    """Closing the cluster fails the test if the broker has ended."""
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(before[0], 8192), before[1]))
    with contextlib.ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, before)
        cluster = stack.enter_context(contextlib.closing(ProcessCluster(tmp_path, size=1)))
        # glibc maps 64 MiB for each thread's arena, which would count and is never used.
        script = f'ulimit -n {open_files} && MALLOC_ARENA_MAX=1 exec "$@"'
        cluster.brokers[0].command[:0] = ["sh", "-c", script, "sh"]
        cluster.start()
        cluster.admin.create_topic("s", 1, replicas=1)
        cluster.brokers[0].cap_address_space(1024 * MIB)
        yield Capped(cluster, stack)


def test_lying_lengths(capped):
    for _ in range(50):
        capped.connect(struct.pack(">ih", 100 * MIB, PRODUCE))
    for lie in (
        struct.pack(">ih", 100 * MIB + 1, PRODUCE),
        struct.pack(">ih", 10 * MIB + 1, METADATA),
        request(METADATA, 1, struct.pack(">i", 2**31 - 1)),
        request(METADATA, 1, struct.pack(">i", 4 * MIB) + bytes(8 * MIB)),
    ):
        assert answer(capped.connect(lie)) == b""
    capped.assert_serves()
    assert "others need the memory" not in capped.broker.output(), "a length alone took a share"


def varint(number: int) -> bytes:
    groups = [2 * number >> shift & 0x7F for shift in range(0, number.bit_length() + 1, 7)]
    return bytes(group | 0x80 for group in groups[:-1]) + bytes(groups[-1:])


def crc32c(data: bytes) -> int:
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc ^ 0xFFFFFFFF


def zeros_in_zstd(size: int) -> bytes:
    """A valid batch of one record, whose value is `size` zeros: four bytes for each 128 KiB."""

    def block(kind: int, length: int, content: bytes, is_last: bool = False) -> bytes:
        return (length << 3 | kind << 1 | is_last).to_bytes(3, "little") + content

    start = b"\0\0\0\1" + varint(size)
    start = varint(len(start) + size + 1) + start
    blocks = block(0, len(start), start) + block(1, 1 << 17, b"\0") * (size >> 17)
    records = b"\x28\xb5\x2f\xfd\0\x38" + blocks + block(0, 1, b"\0", is_last=True)
    covered = struct.pack(">hiqqqhii", 4, 0, -1, -1, -1, -1, -1, 1) + records
    return struct.pack(">qiibI", 0, len(covered) + 9, -1, 2, crc32c(covered)) + covered


def test_a_compression_bomb(capped):
    connection = capped.connect()
    assert produce(connection, zeros_in_zstd(1536 * MIB)) == (KafkaError.MSG_SIZE_TOO_LARGE, -1)
    capped.assert_serves()
    assert produce(connection, zeros_in_zstd(255 * MIB)) == (0, 1)
    assert capped.broker.peak_resident_bytes() < 200 * MIB, "the batch was held whole"


def test_five_thousand_idle_connections(capped):
    idle = []
    for _ in range(5000):
        idle.append(capped.connect(request(API_VERSIONS, 0, b"")))
        assert answer(idle[-1])
    capped.assert_serves()
    idle[0].sendall(request(API_VERSIONS, 0, b""))
    assert answer(idle[0])


@pytest.mark.parametrize("open_files", [256])
def test_connections_past_the_limit_are_closed_until_others_end(capped):
    def is_served() -> bool:
        return bool(answer(capped.connect(request(API_VERSIONS, 0, b""))))

    capped.write()
    crowd = [capped.connect() for _ in range(256)]
    assert answer(crowd[-1]) == b""
    capped.await_log("rejecting a client: 160 are connected")
    capped.write()
    for connection in crowd:
        connection.close()
    eventually("a new client was served", is_served)
    capped.assert_serves()


def test_half_sent_requests(capped):
    # Four fill the budget. In the order of arrival, the rest would hold it for minutes.
    for _ in range(400):
        capped.connect(struct.pack(">ih", 64 * MIB, PRODUCE) + bytes(20_000))
    capped.await_log("a request comes too slowly")
    capped.assert_serves()


def test_consumers_that_never_read(capped):
    for _ in range(20):
        capped.write()
    body = struct.pack(">iiiibih1siiqi", -1, 0, 1, 50 * MIB, 0, 1, 1, b"s", 1, 0, 0, 50 * MIB)
    # Several each, since the kernel takes the first megabytes.
    for _ in range(100):
        capped.connect(request(FETCH, 4, body) * 8)
    capped.await_log("does not read its responses")
    capped.assert_serves()


def test_other_answers_that_are_never_read(capped):
    # Each name comes back in its error.
    names = [struct.pack(">h", 32_000) + b"%32000d" % n for n in range(300)]
    asking = request(METADATA, 1, struct.pack(">i", len(names)) + b"".join(names))
    for _ in range(150):
        capped.connect(asking)
    capped.await_log("does not read its responses")
    capped.assert_serves()
