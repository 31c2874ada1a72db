"""Faults of the network."""

from harness.faults.cluster import COORDINATOR, host
from harness.faults.network import CLIENTS
from harness.faults.strike import Strike
from harness.waiting import eventually


def cut_from_brokers(strike: Strike, both_ways: bool) -> None:
    with strike.cut_from([host(other) for other in strike.others], both_ways):
        eventually("an in-sync set to shrink", strike.has_shrunk)
        strike.linger()


def cut_from_coordinator(strike: Strike, both_ways: bool) -> None:
    with strike.cut_from([COORDINATOR], both_ways):
        strike.await_failover()


def cut_from_clients(strike: Strike, both_ways: bool) -> None:
    with strike.cut_from([CLIENTS], both_ways):
        eventually(
            "the writes to its partitions to stall",
            lambda: strike.traffic.is_stalled() or strike.victim not in strike.leaders(),
        )
        strike.linger()


def cut_from_all_but_clients(strike: Strike) -> None:
    """It goes on taking records that it can never commit, while another leads."""
    with strike.cut_from([COORDINATOR, *map(host, strike.others)], both_ways=True):
        strike.await_failover()
