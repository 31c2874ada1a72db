"""Millrace alone, as partitions, connections and logs grow."""

import time
from collections.abc import Iterator

from bench import loads
from bench.probe import Probe
from bench.systems import System, system
from bench.trials import LARGE, Figures, Terms, fail_over, fill, metered

MAX_OPEN_FILES = 4096


def measure(terms: Terms) -> Iterator[tuple[str, int, Figures]]:
    """What grew, to what size, and the figures. Each size gets a new cluster."""
    for trial, sizes in (
        (partitions, [1000, 10_000, 50_000]),
        (connections, [100, 1000]),
        (log, [10**6, 10**7]),
    ):
        for size in map(terms.scaled, sizes):
            with system("millrace", terms.scale) as millrace:
                millrace.limit_open_files(MAX_OPEN_FILES)
                millrace.start()
                yield trial.__name__, size, trial(millrace, size, terms)


def partitions(millrace: System, count: int, terms: Terms) -> Figures:
    topics = [f"crowd-{n}" for n in range(10)]
    create_s = _timed(millrace.create, topics, max(count // 10, 12))
    fill(millrace, topics)
    idle_s = terms.scaled(10)
    idle = metered(millrace, lambda: time.sleep(idle_s) or {})
    # librdkafka walks all of a broker's partitions for each request. Asked for more requests than
    # it can make walks, it starves those late in its list for up to a minute, failover or not.
    with Probe(millrace, topics, interval_s=0.01 if count <= 10_000 else 0.1) as probe:
        failover_s = fail_over(millrace, probe, topics[0])
    crashed_s = _timed(millrace.start_broker, 1)
    return {
        "create_s": create_s,
        "idle_percent": idle["cpu_s"] / idle_s / 3 * 100,
        "memory_mib": idle["memory_mib"],
        "failover_ms": failover_s * 1e3,
        "crashed_s": crashed_s,
        "stop_s": _timed(millrace.stop_broker, 2),
        "start_s": _timed(millrace.start_broker, 2),
    }


def connections(millrace: System, count: int, terms: Terms) -> Figures:
    with millrace.topic() as topic:
        load = {"producers": count, "seconds": terms.scaled(5)}
        return metered(millrace, lambda: loads.generate(millrace.address, topic, **load))


def log(millrace: System, records: int, terms: Terms) -> Figures:
    """All on one broker, in 48 partitions, and killed once the writes have ended."""
    millrace.admin.create_topic_on("log", [[1]] * 48)
    loads.generate(millrace.address, "log", **LARGE, records=records)
    millrace.cluster.brokers[1].kill()
    return {"crashed_s": _timed(millrace.start_broker, 1)}


def _timed(action, *arguments) -> float:
    began = time.monotonic()
    action(*arguments)
    return time.monotonic() - began
