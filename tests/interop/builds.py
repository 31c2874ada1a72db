"""Builds each driver once, in the cache, and returns the command that runs it."""

import functools
import hashlib
import shutil
import sys
from pathlib import Path

from harness import cache, class_archive, kafka, programs
from harness.needs import need_program

_SOURCES = Path(__file__).parent / "drivers"
FRANZ_GO_PACKAGE = "github.com/twmb/franz-go/pkg/kgo"

# For one JVM beside many others.
_SMALL_JVM = ["-XX:+UseSerialGC", "-Xmx256m", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"]


def brief_jvm() -> list[str]:
    return [*kafka.short_lived(), *_SMALL_JVM]


def ahead() -> None:
    """The slow ones, before a test asks for them."""
    for build in (class_archive.make, java, streams_jars, kafkajs, franz_go, franz_go_tests):
        build()
    kafka.jars("debezium")


@functools.cache
def java() -> list[str]:
    return _java("Driver", kafka.jars())


def java_loop() -> list[str]:
    return _java("Loop", kafka.jars())


def java_streams(scratch: Path) -> list[str]:
    program, *arguments = _java("Tally", kafka.jars(), streams_jars())
    # RocksDB unpacks its library at each start, and leaves it behind when killed.
    return [program, f"-Djava.io.tmpdir={scratch}", *arguments]


def streams_jars() -> Path:
    """The directory of Kafka Streams and RocksDB."""
    version = f"-Dkafka.version={kafka.version()}"
    return _built("streams", "mvn", "-B", "-q", version, "dependency:copy-dependencies")


@functools.cache
def franz_go() -> list[str]:
    return [str(_built("go", "go", "build", "-buildvcs=false", "-o", "driver") / "driver")]


def franz_go_tests() -> Path:
    """The binary of that package's own tests, in a directory with the driver's `go.mod`."""
    return _built("go", "go", "test", "-c", "-vet=off", "-o", "tests", FRANZ_GO_PACKAGE) / "tests"


@functools.cache
def kafkajs() -> list[str]:
    folder = _built("node", "npm", "ci", "--omit=dev", "--ignore-scripts", "--no-audit")
    return ["node", str(folder / "driver.js")]


def confluent() -> list[str]:
    return [sys.executable, str(_SOURCES / "python" / "confluent.py")]


def confluent_loop() -> list[str]:
    return [sys.executable, str(_SOURCES / "python" / "loop.py")]


def kcat() -> list[str]:
    need_program("kcat")
    return [sys.executable, str(_SOURCES / "python" / "kcat.py")]


def _java(main: str, *jar_folders: Path) -> list[str]:
    jars = ":".join(f"{folder}/*" for folder in jar_folders)
    folder = _built("java", "javac", "-proc:none", "-cp", jars, f"{main}.java", "-sourcepath", ".")
    return ["java", *brief_jvm(), "-cp", f"{jars}:{folder}", main]


def _built(language: str, *command: str) -> Path:
    """A copy of the sources in which the command has run."""
    need_program(command[0])
    sources = sorted(path for path in (_SOURCES / language).iterdir() if path.is_file())
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sources)) + repr(command).encode())

    def build(folder: Path) -> None:
        for source in sources:
            shutil.copy(source, folder)
        programs.output(command, cwd=folder, timeout_s=3600)

    return cache.filled(f"driver-{language}-{digest.hexdigest()[:12]}", build)
