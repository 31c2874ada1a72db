"""The figures of object storage as Markdown."""

import math
from dataclasses import dataclass
from statistics import median

from bench.bucket.memory import LIMIT_MIB
from bench.report import cell, conditions, table

# By part and figure, the value of each run.
Results = dict[tuple[str, str], list[float]]


@dataclass(frozen=True)
class Row:
    """A row without a bound explains the one above it."""

    part: str
    figure: str
    label: str
    at_least: float = -math.inf
    at_most: float = math.inf

    def target(self, values: list[float]) -> str:
        verdict = "" if self.at_least <= median(values) <= self.at_most else ", **missed**"
        if math.isfinite(self.at_least):
            return f"At least {self.at_least:g}{verdict}"
        if math.isfinite(self.at_most):
            return f"At most {self.at_most:g}{verdict}"
        return ""


def _produce_rows(shape: str) -> list[Row]:
    ratio, uploaded = f"of {shape} batches, with a bucket / without", "Bytes uploaded / produced"
    return [
        Row("produce", f"{shape}_rate", f"Rate {ratio}", at_least=0.85),
        Row("produce", f"{shape}_raw_rate", "The same, with the store's CPU time left in"),
        Row("produce", f"{shape}_uploaded", f"{uploaded} during that load"),
        Row("produce", f"{shape}_p99", f"p99 {ratio}", at_most=1.15),
        Row("produce", f"{shape}_raw_p99", "The same, with the store at rest on the other side"),
        Row("produce", f"{shape}_plain_p99_ms", "The p99 with the store at rest, ms"),
        Row("produce", f"{shape}_paced_uploaded", f"{uploaded} during that load"),
    ]


ROWS = [
    *_produce_rows("large"),
    *_produce_rows("small"),
    Row("loss", "lost_s", "Writes lost with every volume, s", at_most=30),
    Row("loss", "uncertainty_s", "The most by which sampling overstates that, s"),
    Row("loss", "backup_age_s", "Highest age of the last backup under that load, s"),
    Row("history", "rate", "Rate of reading history / a plain download", at_least=0.7),
    Row("history", "plain_mib_per_s", "The plain download, MiB/s"),
    Row("history", "downloaded", "Bytes that the brokers downloaded / stored"),
    Row("history", "live_p99", "p99 of live consumers, during that read / alone", at_most=2),
    Row("history", "curl_p99", "The same, during the plain download instead"),
    Row("history", "alone_p99_ms", "The p99 alone, ms"),
    Row("history", "beside_mib_per_s", "The read beside them, MiB/s"),
    Row("scaling", "time", "Time to add a broker, ten times the history / once", at_most=1.5),
    Row("scaling", "moving_s", "That time with ten times the history, s"),
    Row("scaling", "copied", "Bytes copied, ten times the history / once"),
    Row("puts", "per_s", "PUTs a second for 10,000 slow partitions", at_most=2),
    Row("puts", "expiring_per_s", "The same, once retention deletes as much", at_most=2),
    Row("puts", "per_round", "PUTs for a backup round"),
    Row("puts", "per_upload", "PUTs to upload a partition's tail"),
    Row("puts", "per_expiry", "PUTs to expire a remote segment"),
    Row("puts", "idle_brokers", "PUTs by the brokers while all partitions are idle", at_most=0),
    Row("puts", "idle_coordinator", "PUTs by the coordinator for a round meanwhile"),
    Row("restore", "serving_s", "Restoring 1,000 partitions, s", at_most=30),
    Row("restore", "store_cpu_s", "The store's CPU time meanwhile, s"),
    Row("memory", "extra_mib", "A broker's extra memory, MiB", at_most=64),
    Row("memory", "without_mib", "Its memory without a bucket, MiB"),
    Row("memory", "limited_mib", f"Its memory with a limit of {LIMIT_MIB} MiB", at_most=LIMIT_MIB),
]


def whole(runs: int, results: Results, is_quick: bool) -> str:
    """Has the rows that were measured."""
    lines = [
        [row.label, cell(values), "" if is_quick else row.target(values)]
        for row in ROWS
        if (values := results.get((row.part, row.figure)))
    ]
    heading = "A quick run, whose figures are not valid." if is_quick else conditions(runs)
    return f"{heading}\n\n{table(['Measure', 'Result', 'Target'], lines)}"
