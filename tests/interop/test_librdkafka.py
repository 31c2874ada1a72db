"""Cases in which librdkafka depends on a detail of the broker's responses."""

import time

from confluent_kafka import Consumer, KafkaError, Producer

from harness import clients
from harness.waiting import eventually


def test_only_the_invalid_records_of_a_batch_are_reported_as_invalid(stage):
    topic = stage.topic(partitions=1, config={"cleanup.policy": "compact"})
    overrides = {"linger.ms": 60_000, "batch.num.messages": 20}
    producer = Producer(clients.settings(stage.bootstrap, overrides))
    # Records that wait for the topic's metadata might not end up in one batch.
    producer.list_topics(topic, timeout=30)
    keyless, errors = {2, 7, 19}, {}
    for number in range(20):
        key = None if number in keyless else b"key"
        producer.produce(
            topic,
            b"value",
            key,
            0,
            on_delivery=lambda error, _, n=number: errors.update({n: error}),
        )
    assert producer.flush(60) == 0
    invalid, innocent = KafkaError.INVALID_RECORD, KafkaError._INVALID_DIFFERENT_RECORD
    expected = {number: invalid if number in keyless else innocent for number in range(20)}
    assert {number: error.code() for number, error in errors.items()} == expected


def test_a_consumer_that_unsubscribed_during_a_revocation_can_subscribe_again(stage):
    """Its last subscription is sent as an incomplete join, which is fatal with Apache Kafka."""
    first, second = stage.topic("first", 1), stage.topic("second", 1)
    overrides = {"group.id": stage.name("group"), "group.protocol": "consumer"}
    consumer = Consumer(clients.settings(stage.bootstrap, overrides))
    stage.callback(consumer.close)

    def poll() -> set[str]:
        message = consumer.poll(0.05)
        assert message is None, message.error()
        return {partition.topic for partition in consumer.assignment()}

    def subscribe(topic: str) -> None:
        consumer.subscribe([topic])
        eventually(f"the assignment of {topic}", lambda: poll() == {topic})

    def unsubscribe() -> None:
        consumer.unsubscribe()
        # The client does not say when it has left the group.
        end = time.monotonic() + 3
        while time.monotonic() < end:
            poll()

    subscribe(first)
    consumer.subscribe([second])
    # The revocation arrives, and is not polled.
    time.sleep(2)
    unsubscribe()
    subscribe(first)
    unsubscribe()
    subscribe(second)
