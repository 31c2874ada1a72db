"""Extracts the code blocks, commands and links from the README and the manual."""

import re
import shlex
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from harness import paths

PAGES = [
    paths.ROOT / "README.md",
    paths.ROOT / "CONTRIBUTING.md",
    *sorted((paths.ROOT / "docs").rglob("*.md")),
]
_FENCE = r"^ *```(?P<language>\w*)\n(?P<text>.*?)^ *```$"
_FLAGS = re.MULTILINE | re.DOTALL


@dataclass(frozen=True)
class Block:
    page: Path
    heading: str
    language: str
    text: str


def blocks(page: Path) -> Iterator[Block]:
    heading = ""
    for found in re.finditer(rf"{_FENCE}|^#+ (?P<heading>[^\n]+)", page.read_text(), _FLAGS):
        heading = found["heading"] or heading
        if not found["heading"]:
            yield Block(page, heading, found["language"], textwrap.dedent(found["text"]))


def scripts(page: str, heading: str) -> list[str]:
    """Returns the shell blocks directly under the heading."""
    found = blocks(paths.ROOT / page)
    texts = [block.text for block in found if (block.heading, block.language) == (heading, "sh")]
    assert texts, f"{page} has no commands under {heading!r}"
    return texts


def lines(page: str, heading: str) -> list[str]:
    return "".join(scripts(page, heading)).replace("\\\n", "").splitlines()


def prose(page: Path) -> str:
    return re.sub(_FENCE, "", page.read_text(), flags=_FLAGS)


def spans(page: Path) -> list[str]:
    """Returns the inline code spans, with their line breaks replaced by spaces."""
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose(page))]


def links(page: Path) -> list[str]:
    """Returns the target of each link, as it is written."""
    return re.findall(r"\]\(([^)]+)\)", prose(page))


def anchors(page: Path) -> set[str]:
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def commands(script: str) -> Iterator[list[str]]:
    """Yields the words of each command in the script, without loops and redirections."""
    script = re.sub(r"\$\(\((\d+) \+ \w+\)\)", r"\1", script.replace("\\\n", ""))
    for line in re.sub(r"\$n\b", "0", script).splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        words = []
        for word in [*lexer, ";"]:
            if word in {">", ">>", "<"}:
                words.append(None)
            elif word in {";", "|", "&", "&&"}:
                if words and words[0] not in {"for", "do", "done"}:
                    yield words[: words.index(None)] if None in words else words
                words = []
            else:
                words.append(word)
