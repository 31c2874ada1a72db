"""Raw requests to a Millrace of its own, since the compared clusters must stay whole."""

import contextlib

from differential.rig import clusters, log, topics, transactions
from differential.rig.cluster import Cluster
from differential.rig.records import at, batch


def test_a_new_leader_gives_each_of_the_last_five_batches_its_original_offset(tmp_path):
    with contextlib.closing(clusters.millrace(tmp_path)) as millrace:
        millrace.start()
        with contextlib.closing(Cluster(millrace.addresses, "", "Produce", 9)) as c:
            t = topics.create(c, replicas=[[2, 1, 0]])
            header = {"ProducerId": log.producer_id(c), "ProducerEpoch": 0}

            def send(sequence: int, broker: int) -> tuple[int, int]:
                records = batch(at(1, 2), BaseSequence=sequence, **header)
                [answer] = log.produce(c, None, t, records, to=broker).Responses
                [written] = answer.PartitionResponses
                return written.ErrorCode, written.BaseOffset

            sequences = range(0, 10, 2)
            assert [send(n, 2) for n in sequences] == [(0, n) for n in sequences]
            millrace.brokers[2].kill()

            def successor() -> list[int]:
                leader = topics.describe(c, t.name).Partitions[0].LeaderId
                return [leader] if leader in (0, 1) and send(8, leader)[0] == 0 else []

            [leader] = c.wait("a new leader to answer a retry", successor)
            assert [send(n, leader) for n in sequences] == [(0, n) for n in sequences]
            assert send(10, leader) == (0, 10)


def test_a_partition_is_added_to_a_transaction_only_once_that_is_replicated(tmp_path):
    with contextlib.closing(clusters.millrace(tmp_path)) as millrace:
        millrace.start()
        with contextlib.closing(Cluster(millrace.addresses, "", "AddPartitionsToTxn", 3)) as c:
            t = topics.create(c, replicas=[[0, 1, 2]])
            p = transactions.Producer(c).init()
            followers = [it for n, it in enumerate(millrace.brokers) if n != p.broker]
            for follower in followers:
                follower.freeze()
            fields = {"TransactionalId": p.key, "ProducerId": p.id, "ProducerEpoch": p.epoch}
            fields["Topics"] = [{"Name": t.name, "Partitions": [0]}]
            named = {f"V3AndBelow{name}": value for name, value in fields.items()}
            assert transactions.busy(c.step(None, "AddPartitionsToTxn", p.broker, **named))
            for follower in followers:
                follower.thaw()

            def add() -> bool:
                p.broker = transactions.coordinator(c, p.key)
                return bool(p.add(None, {t.name: [0]}))

            c.wait("the partition to be added", add)
            first = millrace.brokers[p.broker]
            first.kill()

            def described() -> list:
                others = (n for n in range(3) if n != p.broker)
                asked = (c.ask("DescribeTransactions", n, TransactionalIds=[p.key]) for n in others)
                return [it.TransactionStates[0] for it in asked if transactions.succeeded(it)]

            [found] = c.wait("another coordinator", described)
            assert found.TransactionState == "Ongoing"
            assert [(it.Topic, it.Partitions) for it in found.Topics] == [(t.name, [0])]
            c.topics.clear()
