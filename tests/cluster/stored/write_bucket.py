"""Writes a bucket, and a data directory whose history is in it, and records what they hold.

usage, in `tests`: python -m cluster.stored.write_bucket NAME

It needs SeaweedFS, because the data directory names its bucket, and an s3:// URL is the same on
every machine.
"""

import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

from cluster.stored.write import SPACE_ONLY, Author
from harness import stored
from harness.object_storage import Site
from harness.seaweedfs import SeaweedFS


class BucketAuthor(Author):
    def write_all(self) -> None:
        """Leaves some records only in remote segments, and the newest only in backup objects."""
        self.write_plain()
        self.admin.set_config("plain", "local.retention.bytes", 1)
        self.cluster.await_evicted("plain", 27)
        self.admin.set_config("plain", "local.retention.bytes", -2)
        self.write_compressed()
        self.write_compacted()
        self.write_group("consumer")
        self.write_transactional()
        self.cluster.await_backup()


def main(name: str) -> None:
    target = stored.FOLDERS / name
    assert not target.exists(), f"{target} exists"
    with tempfile.TemporaryDirectory() as scratch, Site(Path(scratch)) as site:
        store = site.enter_context(contextlib.closing(SeaweedFS(site.folder)))
        store.start()
        site.url, site.environment = store.create_bucket(stored.BUCKET), store.aws_environment
        cluster = site.started(settings=stored.SETTINGS)
        author = BucketAuthor(cluster)
        author.write_all()
        for process in reversed(cluster.processes):
            process.terminate()
        assert "timed out" not in cluster.brokers[0].output(), "no transaction was left open"
        for part in stored.DATA:
            shutil.copytree(cluster.folder / part, target / part, ignore=SPACE_ONLY)
        for key in store.objects(stored.BUCKET):
            path = target / stored.BUCKET / key
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(store.get(stored.BUCKET, key))
    for pattern in ("*.local", "*.segment", "manifest-1", "*.records", "*.catalog", "*.metadata"):
        assert list(target.rglob(pattern)), f"no file is like {pattern}"
    (target / stored.EXPECTED).write_text(json.dumps(author.expected, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
