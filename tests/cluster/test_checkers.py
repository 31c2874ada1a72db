"""The checkers can fail: each kind of violation is caught and named."""

import struct

import pytest

from harness import segments
from harness.history import Record, numbered, verify

A, B, C = (Record(offset, *numbered(offset)) for offset in range(3))


def at(offset: int, record: Record) -> Record:
    return record._replace(offset=offset)


def test_a_faithful_read_passes():
    verify({0: [A, B, C]}, {0: [A, B, C]})


@pytest.mark.parametrize(
    ("fault", "read"),
    [
        ("1 lost", {0: [A, B]}),
        ("1 lost", {0: [A, at(1, C)]}),
        ("3 lost", {1: [A, B, C]}),
        ("2 duplicated", {0: [A, B, C, at(3, C)]}),
        ("1 never written", {0: [A, B, C, Record(3, b"stray", b"")]}),
        ("1 never written", {0: [A, B, C], 1: [A]}),
        ("out of order", {0: [A, at(1, C), at(2, B)]}),
        ("altered", {0: [A, B._replace(value=b"other"), C]}),
        ("moved", {0: [A, B, at(3, C)]}),
    ],
)
def test_an_unfaithful_read_fails(fault, read):
    with pytest.raises(AssertionError, match=fault):
        verify({0: [A, B, C]}, read)


def test_a_gap_fails_even_if_it_was_acknowledged():
    with pytest.raises(AssertionError, match="after a gap"):
        verify({0: [A, at(2, B)]}, {0: [A, at(2, B)]})


def batch(offset: int, epoch: int = 0, body: bytes = b"records") -> bytes:
    return struct.pack(">qiibIhi", offset, 15 + len(body), epoch, 2, 0, 0, 0) + body


def compare(folder, *replicas: list[bytes]):
    for n, files in enumerate(replicas):
        (folder / str(n)).mkdir()
        for index, data in enumerate(files):
            (folder / str(n) / f"{index}.log").write_bytes(data)
    return segments.verify_identical([folder / str(n) for n in range(len(replicas))], 2)


def test_replicas_may_cut_their_segments_anywhere(tmp_path):
    assert len(compare(tmp_path, [batch(0) + batch(1)], [batch(0), batch(1)])) == 2


@pytest.mark.parametrize(
    ("fault", "other"),
    [
        ("has None", []),
        ("has None", [batch(0)]),
        ("has None where", [batch(0), batch(1), batch(2)]),
        ("of epoch 1", [batch(0), batch(1, epoch=1)]),
        ("where", [batch(0), batch(1, body=b"recordz")]),
        ("torn batch", [batch(0), batch(1)[:-1]]),
    ],
)
def test_a_replica_that_differs_fails(tmp_path, fault, other):
    with pytest.raises(AssertionError, match=fault):
        compare(tmp_path, [batch(0), batch(1)], other)


def test_replicas_that_agree_on_too_little_fail(tmp_path):
    with pytest.raises(AssertionError, match="does not run from 0 to 2"):
        compare(tmp_path, [batch(0)], [batch(0)])


def test_replicas_may_lack_only_what_retention_can_have_taken(tmp_path):
    with pytest.raises(AssertionError, match="has <batch 0"):
        compare(tmp_path, [batch(0), batch(1)], [batch(1)])
    assert len(segments.verify_identical(sorted(tmp_path.iterdir()), 2, kept_from=1)) == 1
