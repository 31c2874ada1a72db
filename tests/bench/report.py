"""The figures as Markdown."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from harness import kafka

SYSTEMS = ("millrace", "kafka")
# By system, trial and figure, the value of each run. For growth: by what grew, its size and figure.
Results = dict[tuple[str, object, str], list[float]]


@dataclass(frozen=True)
class Row:
    label: str
    trial: str
    figure: str
    # How many times better than Kafka we mean to be.
    aim: float | None = None

    def runs(self, results: Results, system: str) -> list[float]:
        return results[system, self.trial, self.figure]

    def advantage(self, results: Results, systems: Sequence[str] = SYSTEMS) -> float:
        ours, theirs = (max(median(self.runs(results, it)), 1e-3) for it in systems)
        return ours / theirs if self.figure.endswith("_per_s") else theirs / ours


ROWS = [
    Row("Large batches, records/s", "large", "records_per_s", 1.5),
    Row("Large batches with TLS on both sides, records/s", "large_tls", "records_per_s"),
    Row("Large batches from Java, records/s", "java_large", "records_per_s", 1.5),
    Row("Small batches, records/s", "small", "records_per_s", 3),
    Row("Small records from Java, records/s", "java_small", "records_per_s", 3),
    Row("Synced writes, records/s", "synced", "records_per_s", 3),
    Row("A backlog from disk, MiB/s", "large", "cold_mib_per_s", 1),
    Row("A backlog from the page cache, MiB/s", "large", "cached_mib_per_s", 1),
    Row("CPU for a fixed load of small batches, s", "small_fixed", "cpu_s", 3),
    Row("CPU for paced small batches, s", "small_paced", "cpu_s", 3),
    Row("CPU for large batches, s", "large", "cpu_s"),
    Row("CPU for large batches with TLS on both sides, s", "large_tls", "cpu_s"),
    Row("CPU for large batches from Java, s", "java_large", "cpu_s"),
    Row("CPU for small records from Java, s", "java_small", "cpu_s"),
    Row("p99 of paced small batches, ms", "small_paced", "p99_ms", 3),
    Row("p99 of paced large batches, ms", "large_paced", "p99_ms", 3),
    Row("A broker's memory, large batches, MiB", "large", "memory_mib", 10),
    Row("A broker's memory, small batches, MiB", "small", "memory_mib", 10),
    Row("Failover, ms", "faults", "failover_ms", 10),
    Row("Failover among 10,000 partitions, ms", "crowded", "failover_ms", 10),
    Row("Longest gap in a rolling restart, ms", "faults", "gap_ms", 2),
    Row("Cold start to the first write, ms", "start", "ms", 10),
]

_GROWTH = {
    "partitions": (
        "Partitions",
        {
            "create_s": "Creating them, s",
            "idle_percent": "Idle CPU a broker, % of a core",
            "memory_mib": "A broker's memory, MiB",
            "failover_ms": "Failover, ms",
            "crashed_s": "Start after a crash, until in sync, s",
            "stop_s": "Clean stop, s",
            "start_s": "Clean start, until in sync, s",
        },
    ),
    "connections": (
        "Connections to each broker",
        {"records_per_s": "Small batches, records/s", "memory_mib": "A broker's memory, MiB"},
    ),
    "log": ("Records of 1 KiB on a broker", {"crashed_s": "Start after a crash, s"}),
}


def measured(results: Results, systems: Sequence[str] = SYSTEMS) -> list[Row]:
    return [it for it in ROWS if all((name, it.trial, it.figure) in results for name in systems)]


def whole(runs: int, results: Results) -> str:
    """Of what was measured."""
    heading = f"Apache Kafka {kafka.version()}; {conditions(runs)}"
    parts = [heading, comparison(results), _floor(results), _growth(results)]
    return "\n\n".join(filter(None, parts))


def beside_baseline(runs: int, results: Results) -> str:
    builds = ("millrace", "baseline")
    lines = []
    for row in measured(results, builds):
        cells = [cell(row.runs(results, build)) for build in builds]
        lines.append([row.label, *cells, _number(row.advantage(results, builds))])
    builds_table = table(["Measure", "This build", "Baseline", "Times better"], lines)
    return f"{conditions(runs)}\n\n{builds_table}"


def conditions(runs: int) -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((n.split(":")[1].strip() for n in lines if n.startswith("model name")), "unknown")
    memory_gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / (1 << 30)
    return (
        f"{len(os.sched_getaffinity(0))} cores ({model}), "
        f"{memory_gib:.0f} GiB; runs: {runs}; median (lowest to highest)."
    )


def comparison(results: Results) -> str:
    lines = []
    for row in measured(results):
        advantage = row.advantage(results)
        aim = f"{row.aim:g}{'' if advantage >= row.aim else ', **missed**'}" if row.aim else ""
        cells = [cell(row.runs(results, system)) for system in SYSTEMS]
        lines.append([row.label, *cells, _number(advantage), aim])
    return table(["Measure", "Millrace", "Kafka", "Times better", "Aim"], lines)


def _floor(results: Results) -> str:
    if any((system, "floor", "cpu_s_per_gb") not in results for system in SYSTEMS):
        return ""
    columns = []
    for system in SYSTEMS:
        own, least = (results[system, trial, "cpu_s_per_gb"] for trial in ("large", "floor"))
        columns.append([cell(own), cell(least), _number(median(own) / median(least))])
    labels = ["The servers, s", "The floor, measured just after, s", "Multiple of the floor"]
    lines = [list(cells) for cells in zip(labels, *columns, strict=True)]
    return table(["CPU for a gigabyte of large batches", "Millrace", "Kafka"], lines)


def _growth(results: Results) -> str:
    tables = []
    for what, (title, labels) in _GROWTH.items():
        sizes = sorted({size for subject, size, _ in results if subject == what})
        lines = [
            [label, *(cell(results[what, size, figure]) for size in sizes)]
            for figure, label in labels.items()
        ]
        if sizes:
            tables.append(table([title, *(f"{size:,}" for size in sizes)], lines))
    return "\n\n".join(tables)


def table(head: list[str], lines: list[list[str]]) -> str:
    head_line, *rest = (f"| {' | '.join(cells)} |" for cells in [head, *lines])
    rule = "|---" + "|--:" * (len(head) - 1) + "|"
    return "\n".join([head_line, rule, *rest]) if rest else ""


def cell(values: Sequence[float]) -> str:
    spread = f" ({_number(min(values))} to {_number(max(values))})" if len(values) > 1 else ""
    return _number(median(values)) + spread


def _number(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"
