"""Lists where two transcripts differ."""

from collections.abc import Iterator
from dataclasses import dataclass

from differential.rig.connection import CLOSED
from differential.rig.normalise import MESSAGES, Keyed

ABSENT = "<absent>"


@dataclass(frozen=True)
class Step:
    api: str
    version: int
    answer: dict
    # The name of a list from which Millrace may leave entries out.
    partial: str | None = None


@dataclass(frozen=True)
class Difference:
    api: str
    version: int
    step: str
    path: str
    kafka: object
    millrace: object

    def __str__(self) -> str:
        values = f"kafka={_short(self.kafka)} millrace={_short(self.millrace)}"
        return f"{self.api} v{self.version} {self.step} {self.path}: {values}"


def compare(kafka: dict[str, Step], millrace: dict[str, Step]) -> Iterator[Difference]:
    for label, step in (millrace | kafka).items():
        ours, theirs = (
            side[label].answer if label in side else ABSENT for side in (millrace, kafka)
        )
        if ours != theirs and (CLOSED in (ours, theirs) or ABSENT in (ours, theirs)):
            found = [("outcome", _outcome(theirs), _outcome(ours))]
        else:
            found = _walk("", theirs, ours, step.partial)
        for path, *values in found:
            yield Difference(step.api, step.version, label, path.lstrip("."), *values)


def _outcome(answer) -> str:
    return "closed" if answer == CLOSED else ABSENT if answer == ABSENT else "answered"


def _walk(path: str, kafka, millrace, partial: str | None) -> Iterator[tuple]:
    if isinstance(kafka, Keyed) or isinstance(millrace, Keyed):
        kafka, millrace = (Keyed() if side == [] else side for side in (kafka, millrace))
    field = path.rsplit(".", 1)[-1]
    if isinstance(kafka, dict) and isinstance(millrace, dict):
        for key in millrace if field == partial and millrace else kafka | millrace:
            inner = f"{path}[{key}]" if isinstance(kafka, Keyed) else f"{path}.{key}"
            yield from _walk(inner, kafka.get(key, ABSENT), millrace.get(key, ABSENT), partial)
    elif kafka != millrace and not (field in MESSAGES and kafka is None):
        yield path, kafka, millrace


def _short(value) -> str:
    text = repr(value)
    return text if len(text) <= 160 else f"{text[:159]}…"
