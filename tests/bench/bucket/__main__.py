"""Measures object storage against SeaweedFS on loopback. It asserts no speed."""

import argparse
import shutil
import sys
from collections import defaultdict
from pathlib import Path

from bench.bucket import history, memory, producing, puts, report, restores, scaling
from bench.bucket.testbed import open_testbed
from harness import paths

PARTS = {
    "produce": producing.measure,
    "loss": restores.measure_loss,
    "history": history.measure,
    "scaling": scaling.measure,
    "puts": puts.measure,
    "restore": restores.measure_time,
    "memory": memory.measure,
}
QUICK_SCALE = 0.01
# A broker evicts once 30% of its volume is left, and a part writes up to this much.
MIN_FREE_SHARE, WRITTEN_BYTES = 0.3, 20 * 10**9


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="tests/bench/object-storage", description=__doc__, allow_abbrev=False
    )
    parser.add_argument("--quick", action="store_true", help="only check that the parts work")
    parser.add_argument("--runs", type=int, default=1, help="of each part (default: 1)")
    parser.add_argument("--only", choices=PARTS, action="append", help="may be repeated")
    # In the cache, since /tmp may be held in memory.
    parser.add_argument(
        "--directory", type=Path, default=paths.CACHE, help="for the volumes and the store"
    )
    options = parser.parse_args()
    if options.runs < 1:
        parser.error("--runs is at least 1")
    if not options.directory.is_dir():
        parser.error(f"--directory: there is no directory {options.directory.resolve()}")
    disk = shutil.disk_usage(options.directory)
    if not options.quick and disk.free - WRITTEN_BYTES < disk.total * MIN_FREE_SHARE:
        parser.error(
            f"the brokers would evict for lack of space: {options.directory} needs "
            f"{MIN_FREE_SHARE:.0%} of its file system and {WRITTEN_BYTES // 10**9} GB more free"
        )

    scale = QUICK_SCALE if options.quick else 1
    results: report.Results = defaultdict(list)
    try:
        for run in range(options.runs):
            for part in options.only or PARTS:
                with open_testbed(options.directory.resolve(), scale, run) as testbed:
                    figures = PARTS[part](testbed)
                print(f"{part}: {figures}", file=sys.stderr)
                for name, value in figures.items():
                    results[part, name].append(value)
    finally:
        print(report.whole(options.runs, results, options.quick))


main()
