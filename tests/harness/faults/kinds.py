"""The faults. Each one strikes, shows that it took effect, and takes its cause away again."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial

from harness.faults import conditions, corruption, crashes, cuts, disks
from harness.faults.strike import Strike


@dataclass(frozen=True)
class Kind:
    name: str
    inflict: Callable[[Strike], None]
    ends_victim: bool = False
    ends_others: bool = False


@dataclass(frozen=True)
class Condition:
    """A fault that is held while one of the kinds strikes and heals."""

    name: str
    hold: Callable[[Strike], AbstractContextManager[None]]


KINDS = [
    Kind("kill", crashes.kill, ends_victim=True),
    Kind("kill and restart at once", crashes.kill_and_restart_at_once, ends_victim=True),
    Kind("kill with the coordinator", crashes.kill_with_coordinator, ends_others=True),
    Kind("kill all brokers", crashes.kill_all_brokers, ends_others=True),
    Kind("kill all brokers and truncate one", crashes.kill_all_and_truncate_one, ends_others=True),
    Kind("power cut on all brokers", crashes.power_cut, ends_others=True),
    Kind("freeze", crashes.freeze),
    Kind("freeze the coordinator", crashes.freeze_coordinator),
    *(
        Kind(f"{ways} cut from {whom}", partial(cut, both_ways=ways == "two-way"))
        for ways in ("one-way", "two-way")
        for whom, cut in (
            ("brokers", cuts.cut_from_brokers),
            ("the coordinator", cuts.cut_from_coordinator),
            ("clients", cuts.cut_from_clients),
        )
    ),
    Kind("cut from all but clients", cuts.cut_from_all_but_clients),
    Kind("truncate the tail", crashes.truncate_tail, ends_victim=True),
    Kind("wipe", crashes.wipe, ends_victim=True),
    Kind("corrupt a recent segment", corruption.recent_segment, ends_victim=True),
    Kind("corrupt every replica of a segment", corruption.old_segment_everywhere, ends_others=True),
    Kind("corrupt a checkpoint and an index", corruption.derived_files, ends_victim=True),
    Kind("corrupt the metadata", corruption.metadata, ends_victim=True),
    Kind("take the disk's last block", disks.take_last_block),
    Kind("fill the disk and restart", disks.restart_while_full, ends_victim=True),
    Kind("fill the disk and kill another broker", disks.fill_and_kill_another, ends_others=True),
    Kind("hang the disk", disks.hang),
    Kind("slow the disk down", disks.slow_down),
    Kind("run out of file descriptors", disks.exhaust_descriptors),
]

CONDITIONS = [
    Condition("a clock ahead", partial(conditions.wrong_clock, days=8)),
    Condition("a clock behind", partial(conditions.wrong_clock, days=-8)),
    Condition(
        "the coordinator's clock ahead",
        partial(conditions.wrong_clock, days=8, of_coordinator=True),
    ),
    Condition("a running copy", conditions.running_copy),
    Condition("a backlog being read", conditions.backlog),
]
