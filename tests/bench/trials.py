"""What both systems go through. Each trial returns its figures."""

import math
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from bench import loads
from bench.probe import Probe
from bench.systems import System

Figures = dict[str, float]

LARGE = {"record_bytes": 1024, "batch_records": 250, "request_batches": 4}
SMALL = {"record_bytes": 100, "producers": 50}
SPREAD = {"record_bytes": 1024, "producers": 10, "request_batches": 100}


@dataclass
class Terms:
    scale: float
    # The rate of each shape in the first run, which is Kafka's.
    peaks: dict[str, float] = field(default_factory=dict)

    def scaled(self, amount: int) -> int:
        return math.ceil(amount * self.scale)

    def half_peak(self, shape: str) -> int:
        return math.ceil(self.peaks[shape] / 2)


def warm_up(system: System, terms: Terms) -> None:
    """Mostly at a pace that leaves the JIT compilers a core."""
    for _ in _while_compiling(system, terms.scaled(30)):
        _on_new_topic(system, SMALL, seconds=terms.scaled(8), rate=1500)
        _on_new_topic(system, SMALL, seconds=terms.scaled(3))
        _on_new_topic(system, LARGE, records=terms.scaled(200_000))
        synced(system, Terms(terms.scale / 5))


def warm_up_large(system: System, terms: Terms) -> None:
    """The same, for a cluster that will see only large batches."""
    for _ in _while_compiling(system, terms.scaled(10)):
        # Many requests with few bytes, since it is calls that get a method compiled.
        _on_new_topic(system, LARGE | {"batch_records": 4}, seconds=terms.scaled(8), rate=8000)
        _on_new_topic(system, LARGE, records=terms.scaled(300_000))


def large(system: System, terms: Terms) -> Figures:
    """Fills a topic, and reads it back twice while another is written to."""
    with system.topic() as topic, system.topic() as other:
        records = terms.scaled(10**6)
        figures = metered(system, lambda: _light(system, topic, LARGE, records=records))
        terms.peaks.setdefault("large", figures["records_per_s"])
        system.evict_logs()
        writes = LARGE | {"batch_records": 25, "rate": 20_000, "seconds": terms.scaled(4)}
        with loads.generating(system.address, other, **writes):
            whole = {"producers": 0, "records": figures["records"]}
            cold, cached = (_light(system, topic, whole)["seconds"] for _ in range(2))
    size_bytes = figures["records"] * LARGE["record_bytes"]
    return figures | {
        "cold_mib_per_s": size_bytes / cold / 2**20,
        "cached_mib_per_s": size_bytes / cached / 2**20,
        "cpu_s_per_gb": figures["cpu_s"] / size_bytes * 1e9,
    }


def large_tls(system: System, terms: Terms) -> Figures:
    return _on_new_topic(system, LARGE, records=terms.scaled(10**6))


def floor(system: System, terms: Terms) -> Figures:
    """Beside each system, since the cost of fresh page cache drifts."""
    os.sync()
    size_bytes = terms.scaled(10**6) * LARGE["record_bytes"]
    cpu_s = loads.floor_cpu_s(system.folder / "floor", size_bytes)
    return {"cpu_s_per_gb": cpu_s / size_bytes * 1e9}


def small(system: System, terms: Terms) -> Figures:
    figures = _on_new_topic(system, SMALL, seconds=terms.scaled(5))
    terms.peaks.setdefault("small", figures["records_per_s"])
    return figures


def small_fixed(system: System, terms: Terms) -> Figures:
    return _on_new_topic(system, SMALL, seconds=terms.scaled(5), rate=10_000, batch_records=10)


def small_paced(system: System, terms: Terms) -> Figures:
    return _on_new_topic(system, SMALL, seconds=terms.scaled(5), rate=terms.half_peak("small"))


def large_paced(system: System, terms: Terms) -> Figures:
    return _on_new_topic(
        system, LARGE, records=terms.scaled(500_000), rate=terms.half_peak("large")
    )


def synced(system: System, terms: Terms) -> Figures:
    with system.topic(100, {"flush.messages": 1}) as topic:
        return metered(system, lambda: _light(system, topic, SPREAD, seconds=terms.scaled(5)))


def java_large(system: System, terms: Terms) -> Figures:
    return _java(system, terms.scaled(10**6), 1024, ["batch.size=262144", "linger.ms=20"])


def java_small(system: System, terms: Terms) -> Figures:
    return _java(system, terms.scaled(2 * 10**6), 100, ["linger.ms=0"])


def faults(system: System, terms: Terms) -> Figures:
    """A leader is killed. Once it is back, each broker is restarted in turn."""
    with system.topic() as topic:
        with Probe(system, [topic]) as probe:
            failover_s = fail_over(system, probe, topic)
            system.start_broker(1)
        # A new client, which has no backoff left from that.
        with Probe(system, [topic]) as probe:
            began = time.monotonic()
            for broker in range(3):
                system.stop_broker(broker)
                system.start_broker(broker)
                # Millrace moves leaders home in this time, which must count too.
                time.sleep(4)
            return {"failover_ms": failover_s * 1e3, "gap_ms": probe.longest_wait_s(began) * 1e3}


def crowded(system: System, terms: Terms) -> Figures:
    """A leader is killed among 10,000 partitions, and stays down."""
    topics = [f"crowd-{n}" for n in range(10)]
    system.create(topics, max(terms.scaled(1000), 12))
    _settle(system, terms)
    fill(system, topics)
    _settle(system, terms)
    with Probe(system, topics) as probe:
        return {"failover_ms": fail_over(system, probe, topics[0]) * 1e3}


LOADS = [large, floor, small, small_fixed, small_paced, large_paced, synced, java_large, java_small]


def fill(system: System, topics: list[str]) -> None:
    """Puts a record in every partition, so that each has its files."""
    partitions = len(system.admin.partitions(topics[0]))
    for topic in topics:
        # Slowly enough that each leader gets one request, with all its partitions.
        load = {"request_batches": partitions, "rate": partitions * 100, "records": partitions}
        loads.generate(system.address, topic, **load)
    os.sync()


def fail_over(system: System, probe: Probe, topic: str) -> float:
    assert 1 in {partition.leader for partition in system.admin.partitions(topic)}
    probe.resumed_s(time.monotonic())
    killed = time.monotonic()
    system.cluster.brokers[1].kill()
    # A record sent while the signal was on its way may still have been acknowledged.
    dead = time.monotonic()
    return dead - killed + probe.resumed_s(dead)


def metered(system: System, load: Callable[[], Figures]) -> Figures:
    """Adds the CPU time of all server processes, and the largest broker's peak memory."""
    processes, brokers = system.cluster.processes, system.cluster.brokers
    # An earlier trial's dirty pages must not be this one's burden.
    os.sync()
    for broker in brokers:
        broker.reset_peak_resident()
    before_s = sum(process.cpu_s() for process in processes)
    figures = load()
    return figures | {
        "cpu_s": sum(process.cpu_s() for process in processes) - before_s,
        "memory_mib": max(broker.peak_resident_bytes() for broker in brokers) / 2**20,
    }


def _while_compiling(system: System, max_rounds: int) -> Iterator[None]:
    """Rounds, until one in which the JIT compilers took under a tenth of a core."""
    for _ in range(max_rounds):
        before_s, began = system.compiling_s(), time.monotonic()
        yield
        if system.compiling_s() - before_s < (time.monotonic() - began) / 10:
            return


def _settle(system: System, terms: Terms) -> None:
    """Kafka lists new partitions long before it has done with them."""
    for _ in range(terms.scaled(100)):
        if metered(system, lambda: time.sleep(2) or {})["cpu_s"] < 1.5:
            break
    system.await_in_sync()


def _light(system: System, topic: str, shape: dict, **options: int) -> Figures:
    return loads.generate(system.address, topic, **shape, **options, **system.trust)


def _on_new_topic(system: System, shape: dict, **options: int) -> Figures:
    with system.topic() as topic:
        return metered(system, lambda: _light(system, topic, shape, **options))


def _java(system: System, *load) -> Figures:
    with system.topic() as topic:
        place = system.address, topic, system.folder
        return metered(system, lambda: loads.producer_performance(*place, *load))
