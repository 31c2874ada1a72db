"""The checkers of the random faults can fail: each kind of violation is caught and named."""

import pytest

from harness.faults import usage
from harness.faults.ledger import Commits, Ledger, Write
from harness.history import Record

# Two records of one producer, and one of another.
A, B, X = Write(0, 0, 0), Write(0, 0, 1), Write(1, 0, 0)


def ledger_of(acknowledged: dict[Write, int | None], log: list[Write | None]) -> Ledger:
    ledger = Ledger(0)
    for write, offset in acknowledged.items():
        ledger.acknowledge(write, offset)
    for offset, write in enumerate(log):
        if write:
            ledger.read(Record(offset, write.key(), write.value()))
    ledger.judge(len(log))
    return ledger


def test_producers_may_interleave():
    assert ledger_of({A: None, X: 1, B: 2}, [A, X, B]).judged == 3


@pytest.mark.parametrize(
    ("fault", "acknowledged", "log"),
    [
        ("lost", {A: 0, B: 1}, [A]),
        ("lost", {A: None, B: None}, [B]),
        ("out of order", {A: 1, B: 0}, [B, A]),
        ("duplicated", {A: 0}, [A, A]),
        ("duplicated", {A: 1}, [A, A]),
        ("never written", {A: 0}, [A, X]),
        ("moved", {A: 0, X: 1}, [X, A]),
        ("a gap", {A: 0, B: 2}, [A, None, B]),
    ],
)
def test_a_log_that_is_not_what_was_acknowledged_fails(fault, acknowledged, log):
    with pytest.raises(AssertionError, match=fault):
        ledger_of(acknowledged, log)


def test_what_has_passed_may_not_change():
    ledger = ledger_of({A: 0, B: 1}, [A, B])
    with pytest.raises(AssertionError, match="two values"):
        ledger.read(Record(1, X.key(), X.value()))
    with pytest.raises(AssertionError, match="altered"):
        ledger.read(Record(1, B.key(), A.value()))
    with pytest.raises(AssertionError, match="lost"):
        ledger.judge(1)


def test_a_group_has_its_last_commit_or_one_in_doubt():
    commits = Commits(2)
    commits.doubt(0, 1)
    for partition, offset in ((0, 2), (0, 3), (1, 4)):
        commits.acknowledge(partition, offset)
    commits.judge([3, 4])
    commits.judge([1, 4])
    for fetched in ([2, 4], [None, 4], [5, 4], [3, 1]):
        with pytest.raises(AssertionError, match="a lost commit"):
            commits.judge(fetched)


@pytest.mark.parametrize("measure", usage.SLACK)
def test_steady_growth_is_not_flat(measure):
    flat = [usage.Sample(n / 100, 20_000 + n % 7 * 200, 150 + n % 9, 30_000) for n in range(100)]
    usage.verify_flat("it", flat, since=0.5)
    # It triples in the second half.
    factors = [1 + max(0, sample.progress - 0.5) * 4 for sample in flat]
    grown = [
        sample._replace(**{measure: getattr(sample, measure) * factor})
        for sample, factor in zip(flat, factors, strict=True)
    ]
    with pytest.raises(AssertionError, match=f"{measure} grew"):
        usage.verify_flat("it", grown, since=0.5)
