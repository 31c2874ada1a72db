"""kcat, with the system's librdkafka, behind the contract in ../README.md."""

import itertools
import json
import re
import shutil
import signal
import subprocess
import sys

from contract import emit, main

# kcat ends with this driver even if that is killed.
_TIED = ["setpriv", "--pdeathsig", "KILL"] if shutil.which("setpriv") else []

_REBALANCE = re.compile(r"% Group \S+ rebalanced.*?(assign|revoke)")


def run_member(settings: dict, options: dict) -> None:
    # kcat gives a key to the topic's settings if it can, where this one has no effect on a group.
    del settings["auto.commit.interval.ms"]
    flags = _flags(settings)
    # -E, or it ends when it loses a broker.
    command = [*_TIED, "kcat", "-E", "-u", "-J", *flags, "-G", options["group"], *options["topics"]]
    # One pipe keeps the rebalances and the records in order.
    kcat = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    signal.signal(signal.SIGTERM, lambda *_: kcat.terminate())
    for line in kcat.stdout:
        _translate(line)
    sys.exit(kcat.wait())


def answer(connection: dict, op: str, topic="", codec="", records=()) -> object:
    if op == "topics":
        listed = json.loads(_run(*_flags(connection), "-L", "-J"))["topics"]
        return {each["topic"]: len(each["partitions"]) for each in listed}
    assert op == "produce", f"unknown request: {op}"
    for partition, run in itertools.groupby(records, lambda record: record["partition"]):
        lines = "".join(f"{record['key']}\t{record['value'] or ''}\n" for record in run)
        target = [*_flags(connection), "-t", topic, "-p", str(partition)]
        _run("-P", *target, f"-Xcompression.codec={codec}", "-K\t", "-Z", text=lines)
    return None


def _flags(settings: dict) -> list[str]:
    return [f"-X{key}={value}" for key, value in settings.items()]


def _run(*arguments: str, text: str = "") -> str:
    command = ["kcat", *arguments]
    done = subprocess.run(command, input=text, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return done.stdout


def _translate(line: str) -> None:
    if line.startswith("{"):
        # A log line from another thread may come between a record and its newline.
        record, _ = json.JSONDecoder().raw_decode(line)
        fields = {key: record[key] for key in ("topic", "partition", "offset", "key")}
        emit(event="record", **fields, value=record["payload"])
    elif rebalance := _REBALANCE.match(line):
        by_topic = {}
        for topic, partition in re.findall(r"([\w.-]+) \[(\d+)\]", line):
            by_topic.setdefault(topic, []).append(int(partition))
        emit(event="assigned" if rebalance[1] == "assign" else "revoked", partitions=by_topic)
    else:
        sys.stderr.write(line)


if __name__ == "__main__":
    main(answer, run_member)
