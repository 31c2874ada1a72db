"""librdkafka through confluent-kafka, behind the contract in ../README.md."""

import json
import signal
import sys
import threading
import time

from confluent_kafka import (
    Consumer,
    ConsumerGroupTopicPartitions,
    KafkaError,
    KafkaException,
    Producer,
    TopicPartition,
)
from confluent_kafka.admin import (
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    NewPartitions,
    NewTopic,
)
from contract import emit, main


def run_member(settings: dict, options: dict) -> None:
    stopping = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    if "rack" in options:
        settings |= {"client.rack": options["rack"], "statistics.interval.ms": 100}
        settings["stats_cb"] = _report_sources
    consumer = Consumer(settings)
    consumer.subscribe(
        options.get("topics") or [options["pattern"]],
        on_assign=lambda _, partitions: _report("assigned", partitions),
        on_revoke=lambda _, partitions: _report("revoked", partitions),
    )
    while not stopping.is_set():
        message = consumer.poll(0.1)
        if message is None:
            continue
        if error := message.error():
            if error.code() == KafkaError._FATAL:
                raise KafkaException(error)
            print(error, file=sys.stderr)
            continue
        emit(
            event="record",
            topic=message.topic(),
            partition=message.partition(),
            offset=message.offset(),
            key=message.key().decode(),
            value=None if message.value() is None else message.value().decode(),
        )
    consumer.close()


def answer(connection: dict, op: str, **fields) -> object:
    if op == "produce":
        return _produce(connection, **fields)
    admin = AdminClient(connection)
    return _administer(admin, op, **fields)


def _produce(connection: dict, topic: str, codec: str, records: list[dict], pause_ms=0) -> None:
    def give_up_if_refused(error: KafkaError) -> None:
        """librdkafka itself would keep trying."""
        print(error, file=sys.stderr)
        if error.code() == KafkaError._AUTHENTICATION:
            errors.append(error)
            producer.purge(blocking=False)

    producer = Producer(connection | {"compression.type": codec, "error_cb": give_up_if_refused})
    errors = []
    for record in records:
        producer.produce(topic, **record, on_delivery=lambda error, _: errors.append(error))
        if pause_ms:
            time.sleep(pause_ms / 1000)
    producer.flush(60)
    is_done = len(errors) == len(records) and all(error is None for error in errors)
    assert is_done, f"{len(errors)} answers: {set(map(str, errors))}"


def _administer(admin, op, topic="", group="", partitions=0, offset=0, config=None) -> object:
    match op:
        case "topics":
            found = admin.list_topics(timeout=30).topics
            return {name: len(listed.partitions) for name, listed in found.items()}
        case "create_topic":
            return _only(admin.create_topics([NewTopic(topic, partitions, 3, config=config)]))
        case "add_partitions":
            return _only(admin.create_partitions([NewPartitions(topic, partitions)]))
        case "describe_config":
            found = _only(admin.describe_configs([ConfigResource("topic", topic)]))
            return {key: entry.value for key, entry in found.items()}
        case "alter_config":
            changes = [
                ConfigEntry(key, value, incremental_operation=AlterConfigOpType.SET)
                for key, value in config.items()
            ]
            resource = ConfigResource("topic", topic, incremental_configs=changes)
            return _only(admin.incremental_alter_configs([resource]))
        case "delete_records":
            return _only(admin.delete_records([TopicPartition(topic, 0, offset)])).low_watermark
        case "delete_topic":
            return _only(admin.delete_topics([topic]))
        case "groups":
            found = admin.list_consumer_groups().result()
            if found.errors:
                raise KafkaException(*found.errors)
            return [listed.group_id for listed in found.valid]
        case "describe_group":
            found = _only(admin.describe_consumer_groups([group]))
            clients = [member.client_id for member in found.members]
            return {"state": found.state.name.title(), "clients": clients}
        case "group_offsets":
            found = _only(admin.list_consumer_group_offsets([ConsumerGroupTopicPartitions(group)]))
            return {each.partition: each.offset for each in found.topic_partitions}
        case "delete_group":
            return _only(admin.delete_consumer_groups([group]))
    raise ValueError(f"unknown request: {op}")


def _only(futures: dict) -> object:
    (future,) = futures.values()
    return future.result()


def _report(event: str, partitions: list[TopicPartition]) -> None:
    by_topic = {}
    for each in partitions:
        by_topic.setdefault(each.topic, []).append(each.partition)
    emit(event=event, partitions=by_topic)


def _report_sources(statistics: str) -> None:
    for topic in json.loads(statistics)["topics"].values():
        for partition in topic["partitions"].values():
            if partition["rxmsgs"]:
                emit(event="fetched", broker=partition["broker"])


if __name__ == "__main__":
    main(answer, run_member)
