"""The manual's commands, run as they are written."""

import json
import subprocess
import tarfile

import pytest

from harness import manual, paths
from harness.needs import need_program
from harness.terminal import Terminal

READY = "ready 127.0.0.1:9092,127.0.0.1:9093,127.0.0.1:9094\n"


@pytest.fixture
def terminal(tmp_path):
    with Terminal(tmp_path) as terminal:
        terminal.isolate()
        yield terminal


def test_the_readme_with_the_binary_of_a_release_archive(terminal, tmp_path):
    for program in ("cargo", "kcat"):
        need_program(program)
    command = [paths.ROOT / "deploy" / "archive", paths.binary(), tmp_path]
    path = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()
    with tarfile.open(path) as archive:
        archive.extractall(tmp_path / "unpacked", filter="data")
    (folder,) = (tmp_path / "unpacked").iterdir()
    assert list(folder.glob("licences/tokio-1*/LICENSE"))
    terminal.install(folder / "millrace")

    found = manual.lines("README.md", "Millrace")
    dev, tests, *clients = (line.replace("cargo run --release --", "millrace") for line in found)
    assert tests.split()[0] == "tests/run"
    terminal.start(dev)(READY)
    assert terminal("\n".join(clients)) == "hello\n"


def test_getting_started_and_the_client_commands(terminal, tmp_path):
    terminal.start(*manual.scripts("docs/start/getting-started.md", "On your machine"))(READY)
    shown = terminal(*manual.scripts("docs/start/getting-started.md", "Write and read"))
    assert sorted(shown.splitlines()[:2]) == ["coffee", "tea"]

    (tmp_path / "prices.csv").write_text("tea,3\n")
    terminal(*manual.scripts("docs/tasks/clients.md", "Produce"))
    assert sorted(terminal("millrace consume copy prices --until end").split()) == [
        "3",
        "coffee",
        "tea",
    ]

    blocks = manual.blocks(paths.ROOT / "docs/tasks/clients.md")
    (record,) = (block for block in blocks if block.language == "json")
    (tmp_path / "record.json").write_text(record.text)
    terminal("millrace produce audit.one record.json --input json")
    stored = json.loads(terminal("millrace consume audit.one --until end -o json"))
    assert stored == json.loads(record.text) | {"topic": "audit.one", "offset": 0}

    counted, endless = manual.lines("docs/tasks/clients.md", "Consume")
    terminal("seq 10 | millrace produce orders")
    assert len(terminal(counted).splitlines()) == 10
    terminal("echo seen | millrace produce audit.two")
    terminal.start(endless)
    terminal.start("touch audit.log && tail -f audit.log | grep -a --line-buffered seen")("seen")

    watch, reset = manual.lines("docs/tasks/clients.md", "Groups")
    terminal.start(watch)("VERDICT")
    assert "orders" in terminal(reset)


def test_metrics(terminal):
    need_program("curl")
    dev, scrape = manual.lines("docs/tasks/monitoring.md", "Monitoring")
    terminal.start(dev)(READY)
    assert "millrace_coordinator_active 1.0\n" in terminal(scrape)


def test_separate_processes(terminal, tmp_path):
    await_text = terminal.start(
        *manual.scripts("docs/reference/command-line.md", "Separate processes")
    )
    for broker in range(3):
        await_text(f"in sync and ready broker={broker}")
    (tmp_path / "password.txt").write_text("secret\n")
    (tmp_path / "mirror.yaml").write_text(
        "{apiVersion: millrace.dev/v1, kind: StreamMirror, metadata: {name: legacy},"
        " spec: {clusterRef: {name: a}, source: {bootstrapServers: '127.0.0.1:1'}}}"
    )
    commands = manual.lines("docs/reference/command-line.md", "millrace cluster")
    status, volume, loss, finalize, acknowledge, confirm, *changes = commands
    assert "Jx0mVYl2Q0S3n9kq7cT1bw" in terminal(f"{volume} --yes", status=1)
    assert "orders" in terminal(f"{loss} --yes", status=1)
    assert "level 2" in terminal(finalize)
    assert "no unacknowledged loss has the id" in terminal(acknowledge, status=1)
    assert "has no object storage" in terminal(confirm, status=1)
    terminal("\n".join(changes))
    assert "legacy" in terminal(status)


def test_what_validate_prints(tmp_path):
    page = paths.ROOT / "docs/reference/command-line.md"
    (block,) = (block for block in manual.blocks(page) if block.language == "console")
    command, _, shown = block.text.removeprefix("$ ").partition("\n")
    with Terminal(tmp_path) as terminal:
        terminal("sed s/partitions/partitons/ deploy/examples/topic.yaml > topics.yaml")
        assert terminal(command, status=1) == shown
