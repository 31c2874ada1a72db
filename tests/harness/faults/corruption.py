"""Flipped bits. Every record keeps a sound copy somewhere, so none may be lost."""

import contextlib
from pathlib import Path

from harness import segments
from harness.faults import archive
from harness.faults.cluster import BROKERS, host
from harness.faults.strike import Strike
from harness.faults.traffic import PARTITIONS, TOPIC
from harness.process import kill_together
from harness.reader import Reader
from harness.waiting import eventually

# A batch's checksum covers what follows this many bytes.
UNCHECKED_BYTES = 21


def recent_segment(strike: Strike) -> None:
    """After a clean shutdown the broker skips log recovery, so a consumer finds the corruption."""
    strike.broker.terminate()
    partition = strike.chance.randrange(PARTITIONS)
    # Far from the log's start, which retention might take before anyone has read it.
    paths = [path for path in segments.files(strike.replica(partition)) if path.stat().st_size]
    path = strike.chance.choice(paths[-2:])
    batch = strike.chance.choice(segments.batches_of(path))
    _flip_in_batch(strike, path, batch)
    strike.restart_victim()
    eventually("a read to meet it", lambda: _read(strike, partition, batch) or _repairs(strike))


def old_segment_everywhere(strike: Strike) -> None:
    """Each replica of one segment loses another batch, so no replica is whole."""
    cluster, partition = strike.cluster, strike.chance.randrange(archive.PARTITIONS)
    offset = strike.chance.randrange(archive.RECORDS // 2)
    kill_together(cluster.brokers)
    for broker in BROKERS:
        for path in segments.files(strike.archive.replica(broker, partition)):
            for batch in segments.batches_of(path):
                if batch.first_offset <= offset + broker * archive.BATCH_RECORDS < batch.end_offset:
                    _flip_in_batch(strike, path, batch, first_byte=0)
    cluster.start()
    cluster.await_whole()
    for broker in BROKERS:
        eventually(
            f"broker {broker} to repair its replica",
            lambda n=broker: strike.archive.verify_read(n) or _repairs(strike, n),
        )


def derived_files(strike: Strike) -> None:
    """A checkpoint, an index and a producer snapshot, each of another log."""
    strike.broker.terminate()
    patterns = strike.chance.sample(["checkpoint", "*.index", "*.producers"], archive.PARTITIONS)
    damaged = {}
    for partition, pattern in enumerate(patterns):
        replica = strike.archive.replica(strike.victim, partition)
        path = strike.chance.choice(sorted(replica.glob(pattern)))
        damaged[path] = _flip(strike, path, range(path.stat().st_size))
    strike.restart_victim()
    strike.archive.verify_read(strike.victim)
    for path, data in damaged.items():
        eventually(f"{path} to be rebuilt", lambda p=path, d=data: not _holds(p, d), 120)


def metadata(strike: Strike) -> None:
    strike.chance.choice([strike.broker.kill, strike.broker.terminate])()
    path = strike.cluster.data[strike.victim] / "state" / "snapshot"
    _flip(strike, path, range(path.stat().st_size))
    with strike.logging(strike.broker, "fetch the cluster state again"):
        strike.broker.start()


def _flip_in_batch(
    strike: Strike, path: Path, batch: segments.Batch, first_byte: int = UNCHECKED_BYTES
) -> None:
    start = path.read_bytes().index(batch.data)
    _flip(strike, path, range(start + first_byte, start + len(batch.data)))


def _flip(strike: Strike, path: Path, positions: range) -> bytes:
    """Returns what the file then holds."""
    data, position = bytearray(path.read_bytes()), strike.chance.choice(positions)
    data[position] ^= 1 << strike.chance.randrange(8)
    # In place, so that the file's pages stay charged to the broker.
    with path.open("r+b") as file:
        file.write(data)
    print(f"  flipped a bit at byte {position} of {path}", flush=True)
    return bytes(data)


def _repairs(strike: Strike, broker: int | None = None) -> bool:
    """Whether the broker has repaired a range since it started, and knows of no other."""
    page = strike.cluster.metrics_of(strike.victim if broker is None else broker)
    repaired = page.total("millrace_broker_repaired_ranges_total")
    return repaired > 0 and page.total("millrace_broker_corrupt_ranges") == 0


def _read(strike: Strike, partition: int, batch: segments.Batch) -> None:
    """Reads the batch as a consumer in the victim's rack, who must be given it undamaged."""
    starts = [ledger.judged for ledger in strike.traffic.ledgers]
    ends = starts.copy()
    starts[partition], ends[partition] = batch.first_offset, batch.end_offset
    reader = Reader(strike.cluster.bootstrap, TOPIC, starts, {"client.rack": host(strike.victim)})
    with contextlib.closing(reader):
        reader.read_to(ends)
    for record in reader.history[partition]:
        strike.traffic.ledgers[partition].read(record)


def _holds(path: Path, data: bytes) -> bool:
    try:
        return path.read_bytes().startswith(data)
    except FileNotFoundError:
        return False
