"""Clients with a quota get it, and are told to wait. Others are not held up."""

import contextlib
import statistics
import time

from confluent_kafka import Consumer, Producer, TopicPartition

from harness import clients
from harness.loops import Loops
from harness.secured import SecuredCluster, password_of
from harness.waiting import eventually

MIB = 1 << 20
VALUE = b"v" * (16 << 10)
# The first seconds hold the burst that an idle client has saved up.
BURST_S, SPAN_S = 3, 8
# The free clients keep to this, so that they leave the cores to other tests.
FREE_BYTES_PER_S = 8 * MIB


class Meter:
    """A client with librdkafka's default sizes, and when each of its records was done."""

    def __init__(self, login, client_id: str):
        self.throttle_times: list[float] = []
        self._done_at: list[float] = []
        overrides = {
            "client.id": client_id,
            "throttle_cb": lambda event: self.throttle_times.append(event.throttle_time),
            # The harness's impatience would take a long throttle for a dead broker.
            "socket.timeout.ms": 60_000,
        }
        self._settings = clients.settings(login.bootstrap, login.librdkafka() | overrides)

    def elapsed_s(self) -> float:
        """From its first record to its latest."""
        return self._done_at[-1] - self._done_at[0] if self._done_at else 0

    def bytes_per_s(self) -> float:
        """The slope of its total after the burst. Two points would depend on where a batch fell."""
        steady = [at for at in self._done_at if at >= self._done_at[0] + BURST_S]
        return statistics.linear_regression(steady, range(len(steady))).slope * len(VALUE)


class Writing(Meter):
    def __init__(self, login, client_id: str, topic: str):
        super().__init__(login, client_id)
        self._producer, self._topic = Producer(self._settings), topic
        self._sent, self._began = 0, time.monotonic()

    def step(self) -> None:
        due = (time.monotonic() - self._began) * FREE_BYTES_PER_S / len(VALUE)
        while self._sent < min(due, len(self._done_at) + 4 * MIB // len(VALUE)):
            self._producer.produce(self._topic, VALUE, on_delivery=self._delivered)
            self._sent += 1
        self._producer.poll(0.02)

    def close(self) -> None:
        self._producer.purge()
        with contextlib.suppress(AssertionError):
            self._producer.flush(0)

    def _delivered(self, error, _) -> None:
        assert error is None, error
        self._done_at.append(time.monotonic())


class Reading(Meter):
    def __init__(self, login, client_id: str, topic: str):
        super().__init__(login, client_id)
        self._consumer = Consumer(self._settings | {"group.id": topic, "enable.auto.commit": False})
        self._consumer.assign([TopicPartition(topic, 0, 0)])

    def step(self) -> None:
        if (message := self._consumer.poll(0.05)) is not None:
            assert message.error() is None, message.error()
            self._done_at.append(time.monotonic())

    def close(self) -> None:
        self._consumer.close()


def test_a_quota_is_met_within_a_tenth_while_others_run_unhindered(tmp_path):
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(contextlib.closing(SecuredCluster(tmp_path, size=1)))
        cluster.start()
        for user in ("alice", "bob"):
            cluster.access.add_user(user, password_of(user))
            cluster.access.allow(user, "t-")
        cluster.access.set_quota("user", "alice", MIB)
        cluster.access.set_quota("client-id", "limited", MIB)

        meters = {}
        for name, user, client_id in [
            ("free", "bob", "app"),
            ("by-user", "alice", "app"),
            ("by-client-id", "bob", "limited"),
        ]:
            login = cluster.listeners.sasl(user)
            cluster.admin.create_topic(f"t-{name}", 1, replicas=1)
            meters[name, "produce"] = Writing(login, client_id, f"t-{name}")
            # All read what the free producer writes, which is more than a quota allows.
            meters[name, "fetch"] = Reading(login, client_id, "t-free")
        for meter in meters.values():
            stack.callback(meter.close)
        loops = Loops()
        stack.callback(loops.stop)
        loops.start(*(meter.step for meter in meters.values()))

        def is_over() -> bool:
            return all(meter.elapsed_s() > BURST_S + SPAN_S for meter in meters.values())

        eventually("a steady span", lambda: loops.failures or is_over())
        loops.stop()
        loops.check()

    rates = {key: round(meter.bytes_per_s() / MIB, 3) for key, meter in meters.items()}
    print(f"MiB/s: {rates}")
    for key, meter in meters.items():
        if key[0] == "free":
            assert rates[key] > 4, rates
            assert not any(meter.throttle_times), key
        else:
            assert 0.9 <= rates[key] <= 1.1, rates
            assert any(meter.throttle_times), key
