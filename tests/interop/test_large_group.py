"""200 members over 2,000 partitions."""

import time

import pytest

from harness.waiting import eventually
from interop import clients
from interop.clients import COOPERATIVE, UNIFORM
from interop.stage import Stage

MEMBERS, PARTITIONS = 200, 2000


@pytest.fixture(scope="module")
def wide_topic(shared_cluster, tmp_path_factory):
    with Stage(shared_cluster, tmp_path_factory.mktemp("wide")) as stage:
        # One replica, since the group is on trial here and not replication.
        yield stage.topic(partitions=PARTITIONS, replicas=1)


@pytest.mark.parametrize("variant", [COOPERATIVE, UNIFORM], ids=str)
def test_a_large_group_settles(stage, wide_topic, variant, capsys):
    group = stage.group()
    crowd = group.join(clients.FRANZ_GO, variant, topics=[wide_topic], copies=MEMBERS)
    started = time.monotonic()

    def settled() -> bool:
        shares = [sorted(n for _, n in share) for share in crowd.owned_by_copy().values()]
        assert [len(share) for share in shares] == [PARTITIONS // MEMBERS] * MEMBERS
        assert sorted(n for share in shares for n in share) == list(range(PARTITIONS))
        found = group.describe()
        assert (found.state, found.protocol) == ("Stable", variant.protocol)
        assert sorted(sorted(member["partitions"]) for member in found.members) == sorted(shares)
        return True

    eventually("every partition to have one owner", settled, 300)
    with capsys.disabled():
        took_s = time.monotonic() - started
        print(f"\n{variant}: {MEMBERS} members over {PARTITIONS} partitions in {took_s:.1f} s")
