"""Shared by the script that writes a stored data directory and the test that opens it."""

import hashlib
from pathlib import Path

from harness import paths
from harness.millrace import ProcessCluster

FOLDERS = paths.ROOT / "tests" / "cluster" / "stored"
DATA = ["coordinator", "broker-0"]
EXPECTED = "expected.json"
# The name of a sample's bucket, and of the directory that holds its objects.
BUCKET = "bucket"
# A cluster's settings are those of its latest start. This keeps groups' offsets for 4,000 years.
SETTINGS = {"offsets.retention.minutes": 2**31 - 1, "group.initial.rebalance.delay.ms": 0}


def cluster_in(folder: Path) -> ProcessCluster:
    return ProcessCluster(folder, size=1, settings=SETTINGS)


def describe(
    offset: int, timestamp: int, key: bytes | None, value: bytes | None, headers: list | None
) -> str:
    digest = None if value is None else hashlib.sha256(value).hexdigest()[:16]
    return f"{offset} {timestamp} {key!r} {digest} {headers or []}"
