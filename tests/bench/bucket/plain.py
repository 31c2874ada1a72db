"""Transfers by curl, which show what the store costs when Millrace has no part in it."""

import contextlib
import math
import os
import subprocess
import time
from collections.abc import Iterator

from bench.bucket.testbed import BROKERS, BUCKET, TIMEOUT_S, Testbed
from harness import ports, programs, seaweedfs
from harness.object_storage import MIB

# A download has as many bytes in flight as the brokers' `downloads` budgets hold.
_RANGE_BYTES, _CONNECTIONS = 4 * MIB, 6 * BROKERS
_REMOTE_SEGMENT_BYTES = 12 * MIB
_CURL = ["curl", "--disable", "--no-progress-meter", "--fail-early"]
_EACH_TRANSFER = f"""
    aws-sigv4 = "aws:amz:{seaweedfs.REGION}:s3"
    user = "{seaweedfs.ACCESS_KEY_ID}:{seaweedfs.SECRET_ACCESS_KEY}"
    header = "x-amz-content-sha256: UNSIGNED-PAYLOAD"
    noproxy = "*"
    fail
"""


def download(endpoint: str, sizes: dict[str, int]) -> float:
    """Returns the seconds that curl takes to download these objects, and to discard them."""
    transfers = [
        f"""
        url = "{endpoint}/{BUCKET}/{key}"
        range = {start}-{min(start + _RANGE_BYTES, size) - 1}
        output = /dev/null
        write-out = "%{{size_download}} "
        {_EACH_TRANSFER}
        """
        for key, size in sizes.items()
        for start in range(0, size, _RANGE_BYTES)
    ]
    parallel = ["--parallel", "--parallel-immediate", "--parallel-max", _CONNECTIONS]
    command = [*_CURL, *parallel, "--config", "-"]
    began = time.monotonic()
    output = programs.output(command, "next".join(transfers), timeout_s=TIMEOUT_S)
    seconds = time.monotonic() - began
    assert sum(map(int, output.split())) == sum(sizes.values()), output
    return seconds


@contextlib.contextmanager
def uploading(testbed: Testbed, prefix: str, size_bytes: int, seconds: int) -> Iterator[None]:
    """Beside the block, curl spreads this many bytes evenly over this time, at idle priority."""
    count = math.ceil(size_bytes / _REMOTE_SEGMENT_BYTES)
    payload, config = testbed.folder / "payload", testbed.folder / "upload.curl"
    payload.write_bytes(os.urandom(size_bytes // count))
    config.write_text(f"""
        url = "http://{ports.HOST}:{testbed.store.port}/{BUCKET}/{prefix}/[1-{count}]"
        upload-file = "{payload}"
        rate = "{count * 3600 // seconds}/h"
        {_EACH_TRANSFER}
    """)
    with subprocess.Popen(["chrt", "--idle", "0", *_CURL, "--config", config]) as curl:
        try:
            yield
            curl.wait(TIMEOUT_S)
        finally:
            curl.kill()
    assert len(testbed.store.objects(BUCKET, f"{prefix}/")) == count, "curl did not upload all"
