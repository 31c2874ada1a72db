"""Faults of the network."""

from harness.faults.cluster import COORDINATOR, host
from harness.faults.network import CLIENTS
from harness.faults.strike import Strike
from harness.waiting import eventually
from harness.writer import Writer


def cut_from_brokers(strike: Strike, both_ways: bool) -> None:
    with strike.cut_from([host(other) for other in strike.others], both_ways):
        eventually("an in-sync set to shrink", strike.has_shrunk)
        strike.linger()


def cut_from_coordinator(strike: Strike, both_ways: bool) -> None:
    _depose(strike, [COORDINATOR], both_ways)


def _depose(strike: Strike, hosts: list[str], both_ways: bool) -> None:
    """A client whose only connection is to the victim must find the new leader too."""
    admin, topic = strike.cluster.admin, f"lone-{strike.chance.getrandbits(32)}"
    admin.create_topic_on(topic, [[strike.victim, *strike.others]])
    admin.await_in_sync(topic)
    lone = Writer(strike.cluster.addresses[strike.victim], topic, {"enable.idempotence": False})
    assert lone.write(b"before") == 0
    with strike.cut_from(hosts, both_ways):
        strike.await_failover()
        assert lone.write(b"during") >= 1
    strike.cluster.await_whole()
    admin.delete_topic(topic)


def cut_from_clients(strike: Strike, both_ways: bool) -> None:
    with strike.cut_from([CLIENTS], both_ways):
        eventually(
            "the writes to its partitions to stall",
            lambda: strike.traffic.is_stalled() or strike.victim not in strike.leaders(),
        )
        strike.linger()


def cut_from_all_but_clients(strike: Strike) -> None:
    """It goes on taking records that it can never commit, while another leads."""
    _depose(strike, [COORDINATOR, *map(host, strike.others)], both_ways=True)
