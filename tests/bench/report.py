"""The figures as Markdown."""

import os
import statistics
from collections.abc import Sequence
from pathlib import Path

from bench.measure import Figures, Shape
from harness import kafka

_ROWS = [
    ("Records a second", "records_per_s", ",.0f"),
    ("MiB a second", "mib_per_s", ",.1f"),
    ("Latency, median (ms)", "median_ms", ",.0f"),
    ("Latency, 99th percentile (ms)", "p99_ms", ",.0f"),
    ("Servers' CPU (s)", "server_cpu_s", ",.2f"),
    ("Servers' peak resident memory (MiB)", "server_peak_mib", ",.0f"),
    ("Load generator's CPU (s)", "client_cpu_s", ",.2f"),
]


def heading(runs: int) -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((n.split(":")[1].strip() for n in lines if n.startswith("model name")), "unknown")
    memory_gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / (1 << 30)
    return (
        f"Apache Kafka {kafka.version()}; {len(os.sched_getaffinity(0))} cores ({model}), "
        f"{memory_gib:.0f} GiB; runs: {runs}; median (lowest to highest)."
    )


def table(shape: Shape, ours: Sequence[Figures], theirs: Sequence[Figures]) -> str:
    lines = [
        f"| {shape.records:,} of {shape.name} | Millrace | Kafka | Millrace / Kafka |",
        "|---|--:|--:|--:|",
    ]
    for label, field, form in _ROWS:
        columns = [[getattr(run, field) for run in runs] for runs in (ours, theirs)]
        our_median, their_median = map(statistics.median, columns)
        ratio = f"{our_median / their_median:.2f}" if their_median else "-"
        lines.append(f"| {label} | {' | '.join(_cell(c, form) for c in columns)} | {ratio} |")
    return "\n".join(lines)


def _cell(values: Sequence[float], form: str) -> str:
    spread = f" ({min(values):{form}} to {max(values):{form}})" if len(values) > 1 else ""
    return f"{statistics.median(values):{form}}{spread}"
