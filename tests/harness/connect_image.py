"""Stages the build context of an image laid out as `apache/kafka` is: a Java runtime made from this
JDK, and Connect's jars, on no base image.

usage: python -m harness.connect_image DIR
"""

import shutil
import subprocess
import sys
from pathlib import Path

from harness import kafka, paths, scratch_image

# Like the original, it has a user without a number, no entry point, and no plugin directory.
_DOCKERFILE = """\
FROM scratch
COPY root/ /
ENV PATH=/opt/java/openjdk/bin LD_LIBRARY_PATH=/opt/java/shared
USER appuser
"""
_MODULES = "java.se,jdk.crypto.ec,jdk.management,jdk.unsupported"


def stage(folder: Path) -> None:
    root = folder / "root"
    runtime = root / "opt/java/openjdk"
    # Not every system links jlink into its PATH.
    jlink = Path(shutil.which("javac")).resolve().with_name("jlink")
    options = ["--add-modules", _MODULES, "--no-header-files", "--no-man-pages"]
    subprocess.run([jlink, *options, "--output", runtime], check=True, timeout=300)
    shutil.copytree(kafka.jars("connect"), root / "opt/kafka/libs")
    # The Java client of the restart tests, which needs no more than this image has.
    source = paths.ROOT / "tests/interop/drivers/java/Gaps.java"
    compiler = ["javac", "-cp", f"{root}/opt/kafka/libs/*", "-d", root / "opt/gaps", source]
    subprocess.run(compiler, check=True, timeout=300)
    scratch_image.copy(paths.ROOT / "LICENSE", root / "opt/kafka/LICENSE")
    (root / "etc").mkdir()
    (root / "etc/passwd").write_text("appuser:x:1000:1000::/home/appuser:/bin/bash\n")
    (root / "etc/nsswitch.conf").write_text("hosts: files dns\n")
    programs = [runtime / "bin/java", *runtime.rglob("*.so")]
    scratch_image.finish(folder, programs, "opt/java/shared", _DOCKERFILE)


if __name__ == "__main__":
    stage(Path(sys.argv[1]).resolve())
