"""Keeps a Kafka with this suite's settings up until SIGINT or SIGTERM. Run it in `tests`."""

import contextlib
import signal
import sys
import tempfile
from pathlib import Path

from differential.rig import clusters

for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda *_: sys.exit(0))
with (
    tempfile.TemporaryDirectory(prefix="kafka-reference-") as folder,
    contextlib.closing(clusters.kafka(Path(folder))) as cluster,
):
    cluster.start()
    print(f"export MILLRACE_DIFF_KAFKA={cluster.bootstrap}", flush=True)
    signal.pause()
