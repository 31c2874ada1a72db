"""A broker stays within its container's memory limit, whatever its clients leave behind."""

import contextlib
import random
import socket
import struct
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from confluent_kafka import KafkaError, Producer

from harness import clients
from harness.batches import batch, first_batch_of, varint
from harness.cgroups import memory_cgroup
from harness.metrics import Page
from harness.millrace import ProcessCluster
from harness.raw import answer, endpoint, frame, produce, request
from harness.reader import Reader, assigned
from harness.waiting import eventually
from harness.writer import Writer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs cgroups")

MIB = 1 << 20
ZSTD = 4
BUDGET, USED = "millrace_broker_memory_budget_bytes", "millrace_broker_memory_used_bytes"


class Limited:
    """A cluster whose brokers each have a cgroup."""

    def __init__(self, stack, folder, limit_mib: int, size: int):
        self.cgroups = [stack.enter_context(memory_cgroup(limit_mib * MIB)) for _ in range(size)]
        self.cluster = stack.enter_context(contextlib.closing(ProcessCluster(folder, size=size)))
        self.admin, self.bootstrap = self.cluster.admin, self.cluster.bootstrap
        self._metrics = self.cluster.serve_metrics()[1:]
        self._stack = stack
        for cgroup, broker in zip(self.cgroups, self.cluster.brokers, strict=True):
            cgroup.confine(broker)
        self.cluster.start()

    def connect(self, broker: int = 0) -> socket.socket:
        address = endpoint(self.cluster.addresses[broker])
        return self._stack.enter_context(socket.create_connection(address, timeout=120))

    def page(self, broker: int = 0) -> Page:
        return Page(self._metrics[broker])

    def assert_not_killed(self) -> None:
        assert not any(cgroup.oom_kills() for cgroup in self.cgroups), "a broker ran out of memory"


@pytest.fixture
def limited(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda limit_mib, size=1: Limited(stack, tmp_path, limit_mib, size)


def zeros_in_zstd(size: int, history_log: int) -> bytes:
    """A record with the key "k", whose value is `size` zeros: four bytes for each 128 KiB."""

    def block(kind: int, length: int, content: bytes, is_last: bool = False) -> bytes:
        return (length << 3 | kind << 1 | is_last).to_bytes(3, "little") + content

    start = b"\0\0\0\2k" + varint(size)
    start = varint(len(start) + size + 1) + start
    blocks = block(0, len(start), start) + block(1, 1 << 17, b"\0") * (size >> 17)
    header = b"\x28\xb5\x2f\xfd\0" + bytes([history_log - 10 << 3])
    return batch(header + blocks + block(0, 1, b"\0", is_last=True), ZSTD)


def produce_to_all(connection: socket.socket, batches: list[bytes]) -> list[tuple[int, int]]:
    """Sends one batch to each partition of "s". Returns each one's error code and offset."""
    partitions = (struct.pack(">i", index) + frame(it) for index, it in enumerate(batches))
    head = struct.pack(">hhiih1si", -1, -1, 60_000, 1, 1, b"s", len(batches))
    connection.sendall(request(0, 7, head + b"".join(partitions)))
    outcomes = answer(connection)[struct.calcsize(">iih1si") : -4]
    return [(code, offset) for _, code, offset, _, _ in struct.iter_unpack(">ihqqq", outcomes)]


def test_consumers_of_a_backlog_and_producers_of_large_batches_all_finish(limited):
    broker = limited(256)
    partitions, depth = 24, 10
    broker.admin.create_topic("backlog", partitions, replicas=1)
    broker.admin.create_topic("large", 1, replicas=1)
    broker.admin.set_config("large", "max.message.bytes", 8 * MIB)
    value = random.Random(1).randbytes(200_000)
    backlog = [{"value": value, "partition": n} for n in range(partitions) for _ in range(depth)]
    Writer(broker.bootstrap, "backlog").attempt(backlog)
    assert broker.admin.end_offsets("backlog") == [depth] * partitions

    def consume() -> None:
        deadline, count = time.monotonic() + 240, 0
        with contextlib.closing(assigned(broker.bootstrap, "backlog", [0] * partitions, {})) as it:
            while count < partitions * depth:
                broker.assert_not_killed()
                assert time.monotonic() < deadline, f"a consumer has read only {count} records"
                count += sum(message.value() == value for message in it.consume(50, 0.5))

    def write(codec: str) -> None:
        settings = {"compression.type": codec, "message.max.bytes": 8 * MIB, "acks": 1}
        records = [{"value": value[:30_000] * 200}] * 2
        outcomes = Writer(broker.bootstrap, "large", settings).attempt(records)
        assert [type(outcome) for outcome in outcomes] == [int, int], outcomes

    with ThreadPoolExecutor(40) as pool:
        tasks = [pool.submit(consume) for _ in range(25)]
        tasks += [pool.submit(write, codec) for codec in ("zstd", "snappy", "lz4", "gzip") * 2]
        for task in tasks:
            task.result()
    assert "closing a client's connection" not in broker.cluster.brokers[0].output()
    assert broker.page().total(BUDGET) < 256 * MIB


def test_consumers_that_pause_are_neither_dropped_nor_in_the_way(limited):
    broker = limited(256)
    broker.admin.create_topic("s", 1, replicas=1)
    Writer(broker.bootstrap, "s").attempt([{"value": b"v" * 900_000}] * 20)
    body = struct.pack(">iiiibih1siiqi", -1, 0, 1, 50 * MIB, 0, 1, 1, b"s", 1, 0, 0, 50 * MIB)
    paused = [broker.connect() for _ in range(25)]
    for connection in paused:
        connection.sendall(request(1, 4, body))
    for connection in paused:
        assert connection.recv(1, socket.MSG_PEEK)
    broker.assert_not_killed()
    assert broker.page().value(USED, part="responses") > 16 * MIB
    with contextlib.closing(Reader(broker.bootstrap, "s", [0])) as reader:
        reader.read_to([20])
    assert all(len(answer(connection)) > 900_000 for connection in paused)


def test_a_request_that_can_never_fit_is_rejected_and_its_connection_goes_on(limited):
    broker = limited(128)
    broker.admin.create_topic("s", 2, replicas=1)
    connection = broker.connect()
    too_large = (KafkaError.MSG_SIZE_TOO_LARGE, -1)
    assert produce_to_all(connection, [bytes(49 * MIB)] * 2) == [too_large] * 2
    assert produce_to_all(connection, [first_batch_of(1)] * 2) == [(0, 0)] * 2


def test_no_batch_is_decompressed_whole(limited):
    broker = limited(128)
    broker.admin.create_topic("s", 1, replicas=1)
    connection, too_large = broker.connect(), (KafkaError.MSG_SIZE_TOO_LARGE, -1)
    # The history that Java's highest level asks for costs only as much as the batch uses of it.
    assert produce(connection, zeros_in_zstd(MIB, history_log=27)) == (0, 0)
    assert produce(connection, zeros_in_zstd(140 * MIB, history_log=27)) == too_large

    large = zeros_in_zstd(140 * MIB, history_log=21)
    assert produce(connection, large) == (0, 1)
    broker.admin.set_config("s", "compression.type", "uncompressed")
    eventually("the codec applied", lambda: produce(connection, large) == too_large)

    settings = {"compression.type": "producer", "segment.ms": 100, "cleanup.policy": "compact"}
    for key, value in (settings | {"min.cleanable.dirty.ratio": 0}).items():
        broker.admin.set_config("s", key, value)
    last = Writer(broker.bootstrap, "s").write(b"last", key=b"k")

    def is_compacted() -> bool:
        broker.assert_not_killed()
        return broker.cluster.stored_bytes(0, broker.admin.topic_id("s")) < len(large)

    eventually("the large records were compacted away", is_compacted, 120)
    with contextlib.closing(Reader(broker.bootstrap, "s", [0])) as reader:
        reader.read_to([last + 1])
        assert [record.value for record in reader.history[0]] == [b"last"]


def test_no_producer_is_forgotten_by_a_leader_or_its_follower(limited):
    pair = limited(128, size=2)
    pair.admin.create_topic_on("s", [[0, 1]])
    pair.admin.await_in_sync("s")
    connection = pair.connect()
    eventually("the first write", lambda: produce(connection, first_batch_of(0)) == (0, 0))
    head = struct.pack(">hhiih1sii", -1, -1, 60_000, 1, 1, b"s", 1, 0)
    with connection.makefile("rb") as stream:
        for start in range(1, 10_500, 50):
            bodies = (head + frame(first_batch_of(start + n)) for n in range(50))
            connection.sendall(b"".join(request(0, 7, body) for body in bodies))
            for _ in range(50):
                stream.read(int.from_bytes(stream.read(4)))
    assert pair.admin.end_offsets("s") == [10_501]
    assert produce(connection, first_batch_of(1)) == (0, 1)

    pair.admin.set_config("s", "min.insync.replicas", 1)
    pair.cluster.brokers[0].terminate()
    connection = pair.connect(1)
    eventually("the follower led", lambda: produce(connection, first_batch_of(10_500))[0] == 0)
    assert produce(connection, first_batch_of(2)) == (0, 2)


def test_finished_producers_and_aborted_transactions_spill_to_disk(limited):
    broker = limited(96)
    partitions, producers = 100, 1500
    broker.admin.create_topic("s", partitions, replicas=1)
    broker.admin.create_topic("t", 1, replicas=1)
    process, connection = broker.cluster.brokers[0], broker.connect()
    before_bytes = process.allocated_bytes()
    for producer in range(producers):
        outcomes = produce_to_all(connection, [first_batch_of(producer)] * partitions)
        assert outcomes == [(0, producer)] * partitions

    transactor = Producer(clients.settings(broker.bootstrap, {"transactional.id": "t"}))
    transactor.init_transactions(60)
    for number in range(100):
        transactor.begin_transaction()
        transactor.produce("t", b"%d" % number)
        transactor.flush(60)
        (transactor.abort_transaction if number % 10 else transactor.commit_transaction)(60)

    def check() -> None:
        connection = broker.connect()
        for producer in (0, producers // 2, producers - 1):
            retries = [first_batch_of(producer)] * partitions
            assert produce_to_all(connection, retries) == [(0, producer)] * partitions
        with contextlib.closing(Reader(broker.bootstrap, "t", [0])) as reader:
            reader.read_to([181])
            assert [int(record.value) for record in reader.history[0]] == [*range(0, 100, 10)]
        assert process.allocated_bytes() < before_bytes + 16 * MIB
        page = broker.page()
        assert page.value(USED, part="producer_state") < page.value(BUDGET, part="producer_state")

    check()
    broker.admin.set_config("s", "retention.ms", 1)
    expired = [producers] * partitions
    eventually("the records expired", lambda: broker.admin.start_offsets("s") == expired)
    process.terminate()
    process.start()
    broker.cluster.await_brokers([0])
    broker.admin.await_in_sync("s")
    check()
