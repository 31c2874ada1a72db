"""The short form of the object storage benchmark, and the parts that its figures rest on."""

import contextlib
import http.client
import http.server
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from bench.bucket import history, puts, report
from harness import paths, ports


@pytest.mark.parametrize("part", dict.fromkeys(row.part for row in report.ROWS))
def test_a_part_gives_all_its_rows(part: str, tmp_path: Path) -> None:
    flags = ["--quick", f"--only={part}", f"--directory={tmp_path}"]
    command = [sys.executable, "-m", "bench.bucket", *flags]
    environment = os.environ | {"PYTHONPATH": str(paths.ROOT / "tests")}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    labels = [line.split(" | ")[0].removeprefix("| ") for line in done.stdout.splitlines()[4:]]
    assert labels == [row.label for row in report.ROWS if row.part == part]


def test_the_proxy_delays_every_request_of_a_connection(tmp_path: Path) -> None:
    body = os.urandom(3 << 20)

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self) -> None:
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    port = ports.reserve()
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(http.server.ThreadingHTTPServer((ports.HOST, 0), Handler))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        stack.callback(server.shutdown)
        stack.enter_context(history.delaying(port, server.server_port, tmp_path))
        connection = http.client.HTTPConnection(ports.HOST, port, timeout=60)
        stack.callback(connection.close)
        for _ in range(5):
            began = time.monotonic()
            connection.request("GET", "/")
            response = connection.getresponse()
            assert time.monotonic() - began >= history.DELAY_S
            assert response.read() == body


def test_the_daily_average_counts_every_round_and_four_tails_of_each_partition() -> None:
    puts_in_a_day = 5 * 8640 + 2 * 4 * 10_000
    assert puts.daily_average(5, 2) == pytest.approx(puts_in_a_day / 86_400)


def test_a_target_is_missed_by_the_median() -> None:
    rate = report.Row("part", "figure", "Rate", at_least=0.85)
    assert rate.target([0.1, 0.9, 0.9]) == "At least 0.85"
    assert rate.target([0.8, 0.8, 2]) == "At least 0.85, **missed**"
    assert report.Row("part", "figure", "PUTs", at_most=0).target([1]) == "At most 0, **missed**"
