"""Measures Millrace beside Apache Kafka, and as it grows. It asserts no speed."""

import argparse
import contextlib
import functools
import resource
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from bench import chart, growth, report, trials
from bench.systems import system
from bench.trials import Figures, Terms

# Of what, in which trial or at which size, and the figures.
Runs = Iterator[tuple[str, object, Figures]]


def main() -> None:
    parts = {"loads": loads, "tls": tls, "faults": faults, "crowded": crowded, "growth": grow}
    parser = argparse.ArgumentParser(prog="tests/bench/compare", description=__doc__)
    parser.add_argument("--runs", type=int, default=5, help="of each system (default: 5)")
    parser.add_argument("--scale", type=float, default=1, help="times each load (default: 1)")
    parser.add_argument("--only", choices=parts, action="append", help="may be repeated")
    parser.add_argument("--chart", type=Path, help="where to draw the comparison, as SVG")
    parser.add_argument(
        "--baseline", type=Path, help="run only the loads, beside this build of Millrace"
    )
    options = parser.parse_args()
    if options.baseline:
        if options.chart or options.only:
            parser.error("--baseline goes with neither --chart nor --only")
        if not options.baseline.is_file():
            parser.error(f"--baseline: there is no file {options.baseline.resolve()}")
        parts = {"loads": functools.partial(beside_baseline, options.baseline.resolve())}
    if options.runs < 1 or options.scale < 0.001:
        parser.error("--runs is at least 1, and --scale at least 0.001")
    if options.chart and not options.chart.parent.is_dir():
        parser.error(f"--chart: there is no folder {options.chart.parent.resolve()}")
    # The load generator opens up to 3,000 connections.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    results = defaultdict(list)
    try:
        for part in options.only or parts:
            for subject, trial, figures in parts[part](options.runs, Terms(options.scale)):
                print(f"{subject}, {trial}: {figures}", file=sys.stderr)
                for name, value in figures.items():
                    results[subject, trial, name].append(value)
    finally:
        print((report.beside_baseline if options.baseline else report.whole)(options.runs, results))
    if options.chart:
        options.chart.write_text(chart.draw(results))


def loads(runs: int, terms: Terms) -> Runs:
    """Kafka takes minutes to warm up, so both clusters stay, and idle in turn."""
    with system("kafka", terms.scale) as kafka, system("millrace", terms.scale) as millrace:
        both = {"kafka": kafka, "millrace": millrace}
        for each in both.values():
            each.start()
            trials.warm_up(each, terms)
        for name in _turns(runs):
            for trial in trials.LOADS:
                yield name, trial.__name__, trial(both[name], terms)


def beside_baseline(binary: Path, runs: int, terms: Terms) -> Runs:
    """As `loads`, with another build in Kafka's place."""
    old = system("baseline", terms.scale, binary=binary)
    with old as baseline, system("millrace", terms.scale) as millrace:
        for each in (baseline, millrace):
            each.start()
            trials.warm_up(each, terms)
        for run in range(runs):
            for trial in trials.LOADS:
                # The machine drifts by the minute, so the builds take turns at each trial.
                for each in (millrace, baseline) if run % 2 else (baseline, millrace):
                    yield each.name, trial.__name__, trial(each, terms)


def tls(runs: int, terms: Terms) -> Runs:
    """As `loads`, on clusters whose every connection is TLS."""
    with contextlib.ExitStack() as stack:
        both = {}
        for name in _turns(1):
            both[name] = stack.enter_context(system(name, terms.scale, tls=True))
            both[name].start()
            trials.warm_up_large(both[name], terms)
        for name in _turns(runs):
            yield name, "large_tls", trials.large_tls(both[name], terms)


def faults(runs: int, terms: Terms) -> Runs:
    for name in _turns(runs):
        with system(name, terms.scale) as new:
            yield name, "start", {"ms": new.start() * 1e3}
            yield name, "faults", trials.faults(new, terms)


def crowded(runs: int, terms: Terms) -> Runs:
    for name in _turns(runs):
        with system(name, terms.scale) as new:
            new.start()
            yield name, "crowded", trials.crowded(new, terms)


def grow(runs: int, terms: Terms) -> Runs:
    for _ in range(runs):
        yield from growth.measure(terms)


def _turns(runs: int) -> list[str]:
    """Kafka is first, and they swap places each round."""
    return [report.SYSTEMS[(run + turn + 1) % 2] for run in range(runs) for turn in range(2)]


main()
