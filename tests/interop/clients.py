"""The clients, and what each of them can do."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import pytest

from harness.login import Login
from harness.segments import CODECS
from interop import builds


class Variant(NamedTuple):
    """How a member joins its group."""

    protocol: str
    assignor: str

    def __str__(self) -> str:
        return f"{self.protocol}-{self.assignor}"


EAGER = Variant("classic", "range")
COOPERATIVE = Variant("classic", "cooperative-sticky")
UNIFORM = Variant("consumer", "uniform")
SERVER_RANGE = Variant("consumer", "range")


@dataclass(frozen=True)
class Client:
    name: str
    command: Callable[[], list[str]]
    codecs: tuple[str, ...] = tuple(CODECS)
    variants: tuple[Variant, ...] = (EAGER, COOPERATIVE, UNIFORM, SERVER_RANGE)
    # Gives a driver's `login`.
    settings: Callable[[Login], dict[str, str]] = Login.librdkafka

    def __str__(self) -> str:
        return self.name


JAVA = Client("java", builds.java, settings=Login.java)
CONFLUENT = Client("confluent", builds.confluent)
FRANZ_GO = Client("franz-go", builds.franz_go)
KCAT = Client("kcat", builds.kcat, variants=(EAGER, COOPERATIVE))
KAFKAJS = Client("kafkajs", builds.kafkajs, codecs=("none", "gzip", "snappy"), variants=(EAGER,))

ALL = [JAVA, CONFLUENT, FRANZ_GO, KCAT, KAFKAJS]
WITH_ADMIN = [JAVA, CONFLUENT, FRANZ_GO, KAFKAJS]
WITH_OFFSET_DELETION = [JAVA, FRANZ_GO]
WITH_BOTH_PROTOCOLS = [JAVA, CONFLUENT, FRANZ_GO]
# librdkafka has it from 2.2 on, which the system's may predate.
WITH_REAUTHENTICATION = [JAVA, CONFLUENT, FRANZ_GO, KAFKAJS]


def each(clients: list[Client]) -> pytest.MarkDecorator:
    return pytest.mark.parametrize("client", clients, ids=str)
