"""Matches a difference that is intended."""

import re
from collections.abc import Container
from dataclasses import dataclass

from differential.rig.compare import Difference

ANY = object()


@dataclass(frozen=True)
class Allow:
    """`step` and `path` are as a failure prints them; `*` is any text, and `|` parts choices."""

    step: str
    path: str
    kafka: object = ANY
    millrace: object = ANY
    versions: Container[int] | None = None

    def covers(self, difference: Difference) -> bool:
        return (
            _matches(self.step, difference.step)
            and _matches(self.path, difference.path)
            and self.kafka in (ANY, difference.kafka)
            and self.millrace in (ANY, difference.millrace)
            and (self.versions is None or difference.version in self.versions)
        )


def _matches(pattern: str, text: str) -> bool:
    expression = re.escape(pattern).replace(r"\*", ".*").replace(r"\|", "|")
    return re.fullmatch(expression, text) is not None
