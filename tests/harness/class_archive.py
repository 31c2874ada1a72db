"""Archives the classes that Kafka and its tools load, which halves the CPU of starting a JVM.

The tests work without it, and no measured JVM uses it.

usage: python -m harness.class_archive
"""

import contextlib
import tempfile
from pathlib import Path

from harness import cache, kafka, programs

_TOOLS = {
    "TopicCommand": "--create --topic t",
    "VerifiableProducer": "--topic t --max-messages 1",
    "consumer.ConsoleConsumer": "--topic t --max-messages 1 --from-beginning --group g",
    "consumer.group.ConsumerGroupCommand": "--describe --group g",
}


def make() -> None:
    def dump(folder: Path) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            listed, made = _list_classes(Path(scratch)), folder / "unfinished"
            flags = [f"-XX:SharedClassListFile={listed}", f"-XX:SharedArchiveFile={made}"]
            programs.output(kafka.java("-Xshare:dump", jvm=flags), timeout_s=600)
        made.rename(kafka.class_archive())

    cache.filled(kafka.class_archive().parent.name, dump)


def _list_classes(folder: Path) -> Path:
    """Runs a broker and some tools against it, and returns the file that names what they loaded."""

    def listing(name: str) -> str:
        return f"-XX:DumpLoadedClassList={folder / name}.classes"

    settings = {"offsets.topic.num.partitions": 1, "group.initial.rebalance.delay.ms": 0}
    with contextlib.closing(kafka.KafkaCluster(folder, 1, settings)) as cluster:
        (broker,) = cluster.brokers
        broker.command.insert(1, listing("broker"))
        cluster.start()
        for tool, arguments in _TOOLS.items():
            words = ["--bootstrap-server", cluster.bootstrap, *arguments.split()]
            jvm = [*kafka.short_lived(), listing(tool)]
            programs.output(kafka.java(f"org.apache.kafka.tools.{tool}", *words, jvm=jvm))
    # The killed broker may leave half a last line, and a class's id holds only within its own list.
    lines = (line for it in folder.glob("*.classes") for line in it.read_text().splitlines()[:-1])
    joined = folder / "all"
    joined.write_text("\n".join(dict.fromkeys(line.partition(" id: ")[0] for line in lines)))
    return joined


if __name__ == "__main__":
    make()
