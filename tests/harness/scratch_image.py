"""What the build contexts of images without a base have in common."""

import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path


def finish(folder: Path, programs: Sequence[Path], libraries: str, dockerfile: str) -> None:
    """Adds to `folder`/root what the programs link to: the loader, and the rest in `libraries`."""
    root = folder / "root"
    linked = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
    for name, path in set(re.findall(r"^\t(\S+) => (/\S+)", linked, re.MULTILINE)):
        if not Path(path).is_relative_to(root):
            copy(Path(path), root / libraries / Path(name).name)
    for loader in set(re.findall(r"^\t/(\S+)", linked, re.MULTILINE)):
        copy(Path("/", loader), root / loader)

    # Whatever the umask was, the pod's user must be able to read it all.
    for path in [root, *root.rglob("*")]:
        path.chmod(0o755)
    (folder / "Dockerfile").write_text(dockerfile)


def copy(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, destination)
