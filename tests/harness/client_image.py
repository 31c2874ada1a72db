"""Stages the build context of the tests' client image: this Python, confluent-kafka and this
package, on no base image.

usage: python -m harness.client_image DIR
"""

import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import confluent_kafka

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
    _copy(interpreter, root / "python/bin/python3")
    library = Path(sysconfig.get_path("stdlib"))
    shutil.copytree(library, root / "python" / library.relative_to(sys.base_prefix), ignore=_UNUSED)
    client = Path(confluent_kafka.__file__).parent
    for package in (client, client.with_name("confluent_kafka.libs"), Path(__file__).parent):
        shutil.copytree(package, root / "packages" / package.name, ignore=_UNUSED)

    programs = [interpreter, *root.rglob("*.so")]
    linked = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
    for name, path in set(re.findall(r"^\t(\S+) => (/\S+)", linked, re.MULTILINE)):
        if not Path(path).is_relative_to(root):
            _copy(Path(path), root / "python/shared" / Path(name).name)
    for loader in set(re.findall(r"^\t/(\S+)", linked, re.MULTILINE)):
        _copy(Path("/", loader), root / loader)

    # Whatever the umask was, the pod's user must be able to read it all.
    for path in [root, *root.rglob("*")]:
        path.chmod(0o755)
    (folder / "Dockerfile").write_text(_DOCKERFILE)


def _copy(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, destination)


if __name__ == "__main__":
    stage(Path(sys.argv[1]).resolve())
