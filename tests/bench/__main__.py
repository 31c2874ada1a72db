"""Measures Millrace and Apache Kafka in turn, and prints both. It asserts no speed."""

import argparse
import contextlib
import dataclasses
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from bench import report
from bench.measure import SHAPES, Figures, Shape, measure
from harness import paths
from harness.kafka import KafkaCluster
from harness.millrace import ProcessCluster

SYSTEMS = {"millrace": ProcessCluster, "kafka": KafkaCluster}


def main() -> None:
    parser = argparse.ArgumentParser(prog="tests/bench/compare", description=__doc__)
    parser.add_argument("--runs", type=int, default=5, help="of each system (default: 5)")
    parser.add_argument("--scale", type=float, default=1, help="times the records (default: 1)")
    options = parser.parse_args()
    if options.runs < 1 or options.scale < 0.001:
        parser.error("--runs is at least 1, and --scale at least 0.001")
    shapes = [dataclasses.replace(s, records=round(s.records * options.scale)) for s in SHAPES]

    results = defaultdict(list)
    for run in range(options.runs):
        for system in sorted(SYSTEMS, reverse=run % 2 == 0):
            for shape, figures in zip(shapes, run_once(system, shapes), strict=True):
                print(f"run {run + 1}, {system}, {shape.name}: {figures}", file=sys.stderr)
                results[system, shape].append(figures)

    print(report.heading(options.runs))
    for shape in shapes:
        print("\n" + report.table(shape, results["millrace", shape], results["kafka", shape]))


def run_once(system: str, shapes: list[Shape]) -> list[Figures]:
    """On a new cluster, which first takes each load once unmeasured, for the JIT compiler."""
    # In the cache, since /tmp may be held in memory.
    with tempfile.TemporaryDirectory(prefix="bench-", dir=paths.CACHE) as name:
        folder = Path(name)
        try:
            with contextlib.closing(SYSTEMS[system](folder)) as cluster:
                cluster.start()
                for n, shape in enumerate(shapes):
                    measure(cluster, f"warm-up-{n}", shape, folder)
                return [measure(cluster, f"load-{n}", s, folder) for n, s in enumerate(shapes)]
        except Exception:
            for log in sorted(folder.glob("*.log")):
                print(f"--- {log.name}\n{log.read_text(errors='replace')[-6000:]}", file=sys.stderr)
            raise


main()
