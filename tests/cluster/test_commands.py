"""The client commands under faults, in pipes and on a terminal."""

import codecs
import contextlib
import itertools
import json
import socket
import threading

import pytest

from harness import ports
from harness.commands import Commands, lines
from harness.process import kill_together
from harness.waiting import eventually


@pytest.fixture
def millrace(cluster):
    return Commands(f"--bootstrap={cluster.bootstrap}")


def test_nothing_is_lost_or_doubled_while_the_whole_cluster_restarts(cluster, millrace, tmp_path):
    cluster.admin.create_topic("t", 6)
    stop, sent = threading.Event(), 0

    def feed() -> None:
        nonlocal sent
        while not stop.wait(0.001) and sent < 5_000_000:
            producer.stdin.write(b"".join(b"%d %d\n" % (n % 50, n) for n in range(sent, sent + 20)))
            producer.stdin.flush()
            sent += 20

    def await_progress() -> None:
        before = cluster.admin.end_offsets("t")
        grown = lambda: all(map(int.__lt__, before, cluster.admin.end_offsets("t")))  # noqa: E731
        eventually("writes to every partition", grown)

    def terminate(processes) -> None:
        for process in processes:
            process.terminate()

    def lose_responses(processes) -> None:
        """The other leaders then store batches that they cannot acknowledge."""
        processes[-1].freeze()
        backlog = sent + 2000
        eventually("more input", lambda: sent > backlog)
        kill_together(processes)

    with (
        (tmp_path / "read").open("w+b") as read,
        millrace.running("produce t -o json", "--key-separator= ") as producer,
        millrace.running("consume t", stdout=read) as consumer,
    ):
        feeder = threading.Thread(target=feed)
        feeder.start()
        try:
            for end in (terminate, kill_together, lose_responses):
                await_progress()
                end(cluster.processes)
                backlog = sent + 2000
                eventually("input during the outage", lambda n=backlog: sent > n)
                cluster.start()
                cluster.admin.await_in_sync("t")
            await_progress()
        finally:
            stop.set()
            feeder.join()
        counts, errors = producer.communicate(timeout=120)
        assert producer.returncode == 0, errors
        assert json.loads(counts) == {"acknowledged": sent, "unacknowledged": 0}
        followed = lambda: sorted(map(int, (tmp_path / "read").read_bytes().split()))  # noqa: E731
        eventually("the consumer", lambda: consumer.poll() is not None or len(followed()) >= sent)
        assert followed() == list(range(sent))

    stored = list(map(int, millrace("consume t --until end").split()))
    assert sorted(stored) == list(range(sent))
    for _, numbers in itertools.groupby(sorted(stored, key=lambda n: n % 50), lambda n: n % 50):
        assert all(a < b for a, b in itertools.pairwise(numbers))
    cluster.verify_replicas("t")


def test_a_lasting_outage_shows_and_ends_with_the_counts(cluster, millrace):
    cluster.admin.create_topic("t", 1)
    assert millrace.json("cluster status")["healthy"]
    with millrace.running("produce t --timeout 1s") as producer:
        producer.stdin.write(lines(range(5)))
        producer.stdin.flush()
        eventually("five records", lambda: cluster.admin.end_offsets("t") == [5])
        cluster.brokers[2].terminate()
        eventually("an unhealthy status", lambda: not millrace.json("cluster status")["healthy"])
        assert b"t: 0 offline, 1 under-replicated" in millrace("cluster status")
        for broker in cluster.brokers[:2]:
            broker.terminate()
        _, errors = producer.communicate(lines(range(3)), timeout=60)
    assert producer.returncode == 1
    assert b"5 were acknowledged and 3 were not" in errors.splitlines()[-1]


@pytest.mark.parametrize("response", [None, b"", b"HTTP/1.1 400 Bad Request\r\n\r\n"])
def test_a_server_that_is_not_a_broker_is_named_in_one_line(response):
    """The port is closed, the server stays silent, or the server speaks another protocol."""
    address = ports.address()
    host, port = address.split(":")
    with contextlib.ExitStack() as stack:
        if response is not None:
            server = stack.enter_context(socket.create_server((host, int(port))))
            server.settimeout(60)
        process = stack.enter_context(Commands(f"-b{address}").running("topic list"))
        if response:
            stack.enter_context(server.accept()[0]).sendall(response)
        output, errors = process.communicate(timeout=10)
    (line,) = errors.decode().splitlines()
    assert (process.returncode, output) == (1, b"")
    assert address in line
    assert "check" in line.lower()


def test_bad_input_names_its_line_and_what_came_before_is_stored(cluster, millrace, tmp_path):
    cluster.admin.create_topic("t", 1)
    good = b'{"key": "k", "value": null, "headers": [{"key": "h", "value": "v"}]}\r\n\r\n'
    cases = {
        b'{"vlaue": "v"}': "unknown field `vlaue`",
        b'{"key": "k"}': "value is missing",
        b'{"valueBase64": "?"}': "not base64",
        b'{"value": "v"': "EOF",
    }
    for bad, cause in cases.items():
        (tmp_path / "in").write_bytes(good + bad + b"\n" + good)
        line = millrace.refusal("produce t --input json", tmp_path / "in")
        assert all(part in line for part in ('in", line 3', cause, "1 were acknowledged")), line
    assert "absent" in millrace.refusal("produce t", tmp_path / "in", tmp_path / "absent")
    assert "line 1" in millrace.refusal("produce t -K :", stdin=b"no key")
    assert len(millrace.records("t")) == len(cases)


def test_json_input_is_decoded_as_text_and_lines_stay_bytes(cluster, millrace):
    cluster.admin.create_topic("t", 1)
    text = '\ufeff{"value": "é"}\r\n'
    for encoding in ("utf-8", "utf-16-le", "utf-16-be"):
        millrace("produce t --input json", stdin=text.encode(encoding))
    mark = codecs.BOM_UTF8
    millrace("produce t", stdin=mark + b"\xe9\n" + mark + b"\xff\xfe\n")
    assert "save it as UTF-8" in millrace.refusal("produce t", stdin="a\n".encode("utf-16"))
    expected = "é\n".encode() * 3 + b"\xe9\n" + mark + b"\xff\xfe\n"
    assert millrace("consume t --until end") == expected


def test_a_closed_pipe_ends_a_command_quietly(cluster, millrace):
    cluster.admin.create_topic("t", 1)
    millrace("produce t", stdin=lines(range(10_000), 100))
    for command in ("consume t --group g", "group describe g --watch"):
        with millrace.running(command) as process:
            assert process.stdout.readline()
            process.stdout.close()
            assert (process.wait(60), process.stderr.read()) == (0, b"")
    assert cluster.admin.group_offsets("g", "t")[0] < 10_000


def test_a_terminal_gets_questions_progress_and_no_control_character(cluster, millrace, tmp_path):
    cluster.admin.create_topic("t", 1)
    name, file = "g\x1b]0;title\x07\x9b\u202e", tmp_path / "in"
    file.write_bytes(name.encode() + b"\xff\n")
    status, shown = millrace.on_terminal("produce t", file)
    assert (status, b" left" in shown) == (0, True)
    assert millrace("consume t --until end") == file.read_bytes()

    for command in ("consume t -n 1 --group", "group describe", "group describe -o json"):
        status, shown = millrace.on_terminal(command, name)
        assert (status, "title" in shown.decode()) == (0, True)
        assert shown.decode().replace("\r\n", "").isprintable()
    assert [group["group"] for group in millrace.json("group list")] == [name]

    for command in ("topic delete t", f"group delete {name}", f"group reset {name} --to start"):
        status, shown = millrace.on_terminal("", *command.split(" "), typed=b"no\n")
        assert (status, b"nothing was changed" in shown) == (1, True)
        assert shown.decode().replace("\r\n", "").isprintable()
    with millrace.running("topic delete t") as piped:
        preview, refusal = piped.communicate(b"yes\n", 60)[1].decode().splitlines()
    assert (piped.returncode, '"t"' in preview, "--yes" in refusal) == (2, True, True)
    assert cluster.admin.group_offsets(name, "t") == [1]
    assert millrace.on_terminal("topic delete t", typed=b"yes\n")[0] == 0
    assert millrace.json("topic list") == []
