"""The load generators: the light one in `load`, and Kafka's ProducerPerformance."""

import contextlib
import json
import random
import re
import resource
import shutil
import string
import subprocess
from collections.abc import Iterator
from pathlib import Path

from harness import paths
from harness.kafka import java, short_lived

# The tests' build of Millrace is barely optimised, and beside it so is every JVM.
IS_MEASURED = paths.BUILT.name != "quick"
_TIMEOUT_S = 1800
_SUMMARY = re.compile(r"(\d+) records sent, ([\d.]+) records/sec .* ms 99\.9th")


def command_line(address: str, topic: str, **options: int | Path) -> list[str]:
    flags = (f"--{name.replace('_', '-')}={value}" for name, value in options.items())
    return [str(paths.BUILT / "load"), "run", f"--bootstrap={address}", f"--topic={topic}", *flags]


def generate(address: str, topic: str, **options: int | Path) -> dict[str, float]:
    with generating(address, topic, **options) as figures:
        pass
    return figures


@contextlib.contextmanager
def generating(address: str, topic: str, **options: int | Path) -> Iterator[dict[str, float]]:
    """Runs beside the block. The figures are there after it, if every record was read back."""
    command = command_line(address, topic, **options)
    figures: dict[str, float] = {}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as load:
        try:
            yield figures
            output, _ = load.communicate(timeout=_TIMEOUT_S)
        finally:
            load.kill()
    assert load.returncode == 0, f"{command} failed"
    figures.update(json.loads(output))
    figures["records_per_s"] = figures["records"] / figures["seconds"]


def producer_performance(
    address: str, topic: str, scratch: Path, records: int, record_bytes: int, settings: list[str]
) -> dict[str, float]:
    """With the light generator's consumer reading along."""
    # Left to itself the tool draws every byte at random, and spends its time on that.
    letters, payloads = random.Random(0), scratch / "payloads"
    lines = ("".join(letters.choices(string.ascii_letters, k=record_bytes)) for _ in range(999))
    payloads.write_text("\n".join(lines))
    jvm = ["-Xms512M", "-Xmx512M", "-Duser.language=en", "-Duser.country=US"]
    command = java(
        "org.apache.kafka.tools.ProducerPerformance",
        *("--topic", topic, "--num-records", records, "--throughput", -1),
        *("--payload-file", payloads, "--producer-props", f"bootstrap.servers={address}"),
        *("acks=all", "enable.idempotence=true", *settings),
        jvm=jvm if IS_MEASURED else [*jvm, *short_lived()],
    )
    with generating(address, topic, producers=0, records=records):
        done = subprocess.run(command, capture_output=True, text=True, timeout=_TIMEOUT_S)
        summary = _SUMMARY.search(done.stdout)
        # The tool exits 0 even if sends failed.
        assert summary, done.stdout[-2000:] + done.stderr[-4000:]
        assert int(summary[1]) == records, done.stderr[-4000:]
    return {"records": records, "records_per_s": float(summary[2])}


def floor_cpu_s(folder: Path, size_bytes: int) -> float:
    """What it costs to send this much over loopback and append it to a file, three times."""
    folder.mkdir()
    before_s = _children_cpu_s()
    command = [paths.BUILT / "load", "floor", f"--folder={folder}", f"--bytes={size_bytes}"]
    subprocess.run(command, check=True, timeout=_TIMEOUT_S)
    shutil.rmtree(folder)
    return _children_cpu_s() - before_s


def _children_cpu_s() -> float:
    """Counts only children that have ended, so not the servers."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
