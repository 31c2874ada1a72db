"""Keeps a Kafka with this suite's settings up until SIGINT or SIGTERM. Run it in `tests`."""

import argparse
import contextlib
import signal
import sys
import tempfile
from pathlib import Path

from differential.rig import clusters, secured_clusters

KINDS = {
    "open": (clusters.kafka, "MILLRACE_DIFF_KAFKA"),
    "secured": (secured_clusters.Kafka, "MILLRACE_DIFF_SECURED_KAFKA"),
}

parser = argparse.ArgumentParser(prog="python -m differential", description=__doc__)
parser.add_argument("kind", nargs="?", choices=KINDS, default="open")
make, variable = KINDS[parser.parse_args().kind]
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda *_: sys.exit(0))
with (
    tempfile.TemporaryDirectory(prefix="kafka-reference-") as folder,
    contextlib.closing(make(Path(folder))) as cluster,
):
    cluster.start()
    print(f"export {variable}={','.join(cluster.addresses)}", flush=True)
    signal.pause()
