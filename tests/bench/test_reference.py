"""The durability check, held to Apache Kafka: it passes there, and fails when records go astray."""

import contextlib

import pytest
from confluent_kafka import Producer, TopicPartition
from confluent_kafka.admin import AdminClient

from harness import clients, segments
from harness.admin import Admin
from harness.kafka import KafkaCluster
from harness.waiting import eventually
from harness.workload import RECORDS, Workload


def test_the_check_passes_a_failover_of_kafka_and_catches_tampering(tmp_path):
    with contextlib.closing(KafkaCluster(tmp_path)) as kafka:
        kafka.start()
        admin = Admin(kafka.bootstrap)
        admin.create_topic("t", 3, config={"min.insync.replicas": 2})
        assert 1 in {partition.leader for partition in admin.await_in_sync("t")}

        with Workload(kafka.bootstrap, "t") as workload:
            workload.await_progress()
            kafka.brokers[1].kill()
            workload.await_progress()
            kafka.brokers[1].start()
            assert workload.finish() == RECORDS

            admin.await_in_sync("t")
            replicas = [tmp_path / f"kafka-{n}" / "t-0" for n in range(3)]
            end = admin.end_offsets("t")[0]
            eventually("identical replicas", lambda: segments.verify_identical(replicas, end))

            producer = Producer(clients.settings(kafka.bootstrap))
            producer.produce("t", b"stray", b"stray", 2)
            assert producer.flush(60) == 0
            with pytest.raises(AssertionError, match="partition 2: 1 never written"):
                workload.verify_stored()

            client = AdminClient(clients.settings(kafka.bootstrap))
            (deletion,) = client.delete_records([TopicPartition("t", 0, 5)]).values()
            deletion.result()
            with pytest.raises(AssertionError, match="partition 0: 5 lost"):
                workload.verify_stored()
