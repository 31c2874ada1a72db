"""The part of the contract in ../README.md that the two librdkafka drivers share."""

import json
import sys
from collections.abc import Callable


def main(answer: Callable[..., object], run_member: Callable[[dict, dict], None]) -> None:
    bootstrap = sys.argv[1]
    if len(sys.argv) > 2:
        options = json.loads(sys.argv[2])
        run_member(_member_settings(bootstrap, options), options)
        return
    for line in sys.stdin:
        try:
            request = json.loads(line)
            connection = {"bootstrap.servers": bootstrap, **request.pop("login", {})}
            emit(ok=answer(connection, **request))
        except Exception as error:
            emit(error=repr(error))


def emit(**fields) -> None:
    # One write, so that the client's own logging cannot split the line.
    sys.stdout.write(json.dumps(fields) + "\n")
    sys.stdout.flush()


def _member_settings(bootstrap: str, options: dict) -> dict:
    settings = {
        "bootstrap.servers": bootstrap,
        **options.get("login", {}),
        "group.id": options["group"],
        "client.id": options["client"],
        "auto.offset.reset": "earliest",
        "auto.commit.interval.ms": 100,
        "check.crcs": "true",
    }
    if options["protocol"] == "consumer":
        settings["group.protocol"] = "consumer"
        settings["group.remote.assignor"] = options["assignor"]
    else:
        settings["partition.assignment.strategy"] = options["assignor"]
        settings["heartbeat.interval.ms"] = 200
    if "instance" in options:
        settings["group.instance.id"] = options["instance"]
    return settings
