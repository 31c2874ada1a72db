"""Measures Millrace beside Apache Kafka, and as it grows. It asserts no speed."""

import argparse
import resource
import sys
from collections import defaultdict
from pathlib import Path

from bench import chart, growth, report
from bench.systems import system
from bench.trials import FAULTS, LOADS, Terms, warm_up

NAMES = ["kafka", "millrace"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="tests/bench/compare", description=__doc__)
    parser.add_argument("--runs", type=int, default=5, help="of each system (default: 5)")
    parser.add_argument("--scale", type=float, default=1, help="times each load (default: 1)")
    parser.add_argument("--only", choices=["comparison", "growth"], help="leaves the other out")
    parser.add_argument("--chart", type=Path, help="where to draw the comparison, as SVG")
    options = parser.parse_args()
    if options.runs < 1 or options.scale < 0.001:
        parser.error("--runs is at least 1, and --scale at least 0.001")
    terms = Terms(options.scale)
    # The load generator opens up to 3,000 connections.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    print(report.heading(options.runs))
    if options.only != "growth":
        results = compare(options.runs, terms)
        print(f"\n{report.comparison(results)}\n\n{report.floor(results)}", flush=True)
        if options.chart:
            options.chart.write_text(chart.draw(results))
    if options.only != "comparison":
        print(f"\n{report.growth(grow(options.runs, terms))}")


def compare(runs: int, terms: Terms) -> report.Results:
    results = defaultdict(list)
    turns = [NAMES[(run + turn) % 2] for run in range(runs) for turn in range(2)]
    # Kafka takes minutes to warm up, so both clusters stay, and one idles while the other works.
    with system("kafka", terms.scale) as kafka, system("millrace", terms.scale) as millrace:
        both = {"kafka": kafka, "millrace": millrace}
        for each in both.values():
            each.start()
            warm_up(each, terms)
        for name in turns:
            for trial in LOADS:
                note(results, name, trial.__name__, trial(both[name], terms))
    for name in turns:
        with system(name, terms.scale) as new:
            note(results, name, "start", {"ms": new.start() * 1e3})
            for trial in FAULTS:
                note(results, name, trial.__name__, trial(new, terms))
    return results


def grow(runs: int, terms: Terms) -> report.Results:
    results = defaultdict(list)
    for _ in range(runs):
        for what, size, figures in growth.measure(terms):
            note(results, what, size, figures)
    return results


def note(results: report.Results, subject: str, trial: object, figures: dict) -> None:
    print(f"{subject}, {trial}: {figures}", file=sys.stderr)
    for name, value in figures.items():
        results[subject, trial, name].append(value)


main()
