"""Consume-transform-produce loops that abort at random, while they and the brokers are killed.

A loop copies each record to the same partition of its output, in capitals and after the id of the
transaction, to which it also sends its offsets. It reports each transaction and its size as
`committed`, `aborted` by choice, `failed` and therefore aborted, or `held` until it is killed.
"""

from collections import Counter

from harness.history import History
from interop import builds
from interop.application import Application, work_through_crashes
from interop.isolated import COMMITTED, UNCOMMITTED, IsolatedReader, Texts
from interop.stage import Stage

OPTIONS = {"seed": 7, "abort_share": 0.3, "batch": 100}


def test_committed_records_are_read_once_and_aborted_ones_never(stage):
    source = stage.topic("input", partitions=3)
    # Side by side, so that each broker's crash serves both.
    loops = [
        Loop(stage, "java", builds.java_loop(), source),
        Loop(stage, "confluent", builds.confluent_loop(), source),
    ]
    flow = stage.flow(source)

    def await_copies(total: int) -> None:
        for loop in loops:
            loop.await_copies(total)

    def crash() -> None:
        for loop in loops:
            loop.application.crash()

    work_through_crashes(stage, lambda: await_copies(flow.await_progress()), crash)
    await_copies(flow.finish())
    for loop in loops:
        loop.verify(flow.acknowledged())


class Loop:
    def __init__(self, stage: Stage, label: str, command: list[str], source: str):
        self._stage, self._label = stage, label
        self._output = stage.topic(f"{label}-output", partitions=3)
        self._tail = IsolatedReader(stage, self._output, COMMITTED)
        options = {"input": source, "output": self._output, **OPTIONS}
        self.application = Application(stage, label, command, options)

    def await_copies(self, total: int) -> None:
        def copied() -> bool:
            assert self._reported("committed").total() >= total
            assert len(self._tail.so_far()) >= total
            return True

        self.application.wait_until(f"{total} committed records", copied)

    def verify(self, source: History) -> None:
        read = self._tail.to_end()
        assert by_transaction(read) == self._reported("committed"), self._label
        expected = [
            (record.key.decode(), record.value.decode().upper())
            for partition in sorted(source)
            for record in source[partition]
        ]
        assert [(key, value.split()[1]) for key, value in read] == expected, self._label
        assert self._read_afresh(COMMITTED) == read, self._label

        # What the readers above did not see is in the log. A failed transaction may be so in part.
        written = by_transaction(self._read_afresh(UNCOMMITTED))
        for outcome in ("committed", "aborted", "held"):
            reported = self._reported(outcome)
            assert reported, f"{self._label} has {outcome} no transaction"
            assert {name: written[name] for name in reported} == reported, (self._label, outcome)

    def _read_afresh(self, isolation: str) -> Texts:
        return IsolatedReader(self._stage, self._output, isolation).to_end()

    def _reported(self, outcome: str) -> Counter[str]:
        events = self.application.events(outcome)
        return Counter({event["transaction"]: event["records"] for event in events})


def by_transaction(records: Texts) -> Counter[str]:
    return Counter(value.split()[0] for _, value in records)
