"""Kafka Streams with `exactly_once_v2`, while it and the brokers are killed.

The application repartitions numbers by their remainder. It counts each remainder's numbers in a
state store, and joins the even with the odd ones in a window, a number being its own time.
"""

import time
from collections import Counter

from interop import builds
from interop.application import Application, work_through_crashes
from interop.isolated import COMMITTED, UNCOMMITTED, IsolatedReader, Texts

# Odd, so that each has even and odd numbers.
KEYS = 11
WINDOW_MS = 3 * KEYS


def test_counts_and_joins_are_exact_through_crashes(stage):
    topics = {label: stage.topic(label, partitions=3) for label in ("input", "counts", "pairs")}
    counts = IsolatedReader(stage, topics["counts"], COMMITTED)
    pairs = IsolatedReader(stage, topics["pairs"], COMMITTED)
    attempts = IsolatedReader(stage, topics["counts"], UNCOMMITTED)
    options = {
        "keys": KEYS,
        "window_ms": WINDOW_MS,
        # Recent, or retention would delete the results.
        "start_ms": int(time.time() * 1000),
        "state": str(stage.folder / "state"),
    }
    tally = Application(stage, "tally", builds.java_streams(stage.folder), topics | options)
    flow = stage.flow(topics["input"])

    def await_counts(total: int) -> None:
        tally.wait_until(f"{total} counts", lambda: len(counts.so_far()) >= total)

    def is_written(held: dict) -> bool:
        return (held["key"], held["count"]) in attempts.so_far()

    work_through_crashes(
        stage, lambda: await_counts(flow.await_progress()), lambda: tally.crash(is_written)
    )
    total = flow.finish()
    await_counts(total)

    for tail, label, expected in (
        (counts, "counts", expected_counts(total)),
        (pairs, "pairs", expected_pairs(total)),
    ):
        read = tail.to_end()
        assert not Counter(read) - Counter(expected), f"too many {label}"
        assert not Counter(expected) - Counter(read), f"missing {label}"
        assert IsolatedReader(stage, topics[label], COMMITTED).to_end() == read

    # Each crash left a count in the log that had to be made again.
    written = Counter(attempts.to_end())
    assert min(written[held["key"], held["count"]] for held in tally.events("held")) > 1


def expected_counts(total: int) -> Texts:
    return [(str(number % KEYS), str(number // KEYS + 1)) for number in range(total)]


def expected_pairs(total: int) -> Texts:
    return [
        (str(even % KEYS), f"{even} {odd}")
        for even in range(0, total, 2)
        for odd in range(max(even - WINDOW_MS, 0), min(even + WINDOW_MS + 1, total))
        if odd % 2 == 1 and odd % KEYS == even % KEYS
    ]
