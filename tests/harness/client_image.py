"""Stages the build context of the tests' client image: this Python, confluent-kafka and this
package, on no base image.

usage: python -m harness.client_image DIR
"""

import py_compile
import shutil
import subprocess
import sys
import sysconfig
from importlib.util import source_from_cache
from pathlib import Path

import confluent_kafka

from harness import scratch_image

_DOCKERFILE = """\
FROM scratch
COPY root/ /
ENV PATH=/python/bin PYTHONHOME=/python PYTHONPATH=/packages LD_LIBRARY_PATH=/python/shared
USER 65532:65532
CMD ["python3", "-c", "import signal as s; s.signal(s.SIGTERM, lambda *_: None); s.pause()"]
"""

_UNUSED = shutil.ignore_patterns(
    *("__pycache__", "site-packages", "config-*", "ensurepip", "idlelib", "lib2to3", "test"),
    *("tkinter", "_tkinter*", "_test*", "sitecustomize.py"),
)


def stage(folder: Path) -> None:
    root = folder / "root"
    interpreter = Path(sys.executable).resolve()
    scratch_image.copy(interpreter, root / "python/bin/python3")
    library = Path(sysconfig.get_path("stdlib"))
    shutil.copytree(library, root / "python" / library.relative_to(sys.base_prefix), ignore=_UNUSED)
    client = Path(confluent_kafka.__file__).parent
    for package in (client, client.with_name("confluent_kafka.libs"), Path(__file__).parent):
        shutil.copytree(package, root / "packages" / package.name, ignore=_UNUSED)

    _compile(root)
    linked = [interpreter, *root.rglob("*.so")]
    scratch_image.finish(folder, linked, "python/shared", _DOCKERFILE)


def _compile(root: Path) -> None:
    """The pod's user cannot keep bytecode, without which a start takes five times the CPU."""
    places = {"PYTHONHOME": root / "python", "PYTHONPATH": root / "packages"}
    importing = "import runpy, harness.remote, harness.workload, harness.metrics, harness.mounted"
    subprocess.run([sys.executable, "-S", "-c", importing], env=places, cwd=root, check=True)
    # What that wrote goes by its source's time, which an image need not keep.
    for compiled in root.rglob("*.pyc"):
        mode = py_compile.PycInvalidationMode.UNCHECKED_HASH
        py_compile.compile(source_from_cache(compiled), str(compiled), invalidation_mode=mode)


if __name__ == "__main__":
    stage(Path(sys.argv[1]).resolve())
