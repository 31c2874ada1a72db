"""Chooses and runs the tests of franz-go's package `kgo`, at the version that the driver pins."""

import functools
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from interop import builds

_FUNCTION = re.compile(r"^func (\w+)\((?:[^\n]*}$|.*?^}$)", re.MULTILINE | re.DOTALL)
_OUTCOME = re.compile(r"^ *--- (PASS|FAIL|SKIP): (\S+) \(", re.MULTILINE)
_SPEAKER = re.compile(r"=== (?:RUN|CONT|NAME) +(\S*)")
_REMARK = re.compile(r" +\w+_test\.go:\d+: (?!deleting |FAILED TESTING)(.*)")

# Most of a test is waiting, so Go's default of one for each core is too few.
_AT_ONCE = 8
_TIMEOUT_S = 600


@dataclass(frozen=True)
class Run:
    status: int
    output: str

    def named(self, outcome: str) -> set[str]:
        """The tests and subtests that ended with `PASS`, `FAIL` or `SKIP`."""
        return {name for found, name in _OUTCOME.findall(self.output) if found == outcome}

    def remarks(self, test: str) -> list[str]:
        """What it logged, other than about cleaning up."""
        speaker, remarks = None, []
        for line in self.output.splitlines():
            if found := _SPEAKER.match(line):
                speaker = found[1]
            elif speaker == test and (found := _REMARK.match(line)):
                remarks.append(found[1])
        return remarks


def broker_tests() -> set[str]:
    """Those that take their brokers from the environment."""
    return _reaching(r"\b(getSeedBrokers|scramSeeds|oauthSeeds)\b") & all_tests()


def all_tests() -> set[str]:
    """All but those that dial a port which they only assume to be closed."""
    tests = {name for name in _functions() if name.startswith(("Test", "Fuzz"))}
    return tests - _reaching(r'SeedBrokers\(("|deadAddr)')


def run(tests: set[str], bootstrap: str, records: int, folder: Path) -> Run:
    """Leaves the tests' output in `kgo.log`, and their clients' logs and any panic beside it."""
    command = [
        builds.franz_go_tests(),
        "-test.v",
        f"-test.run=^({'|'.join(sorted(tests))})$",
        f"-test.parallel={_AT_ONCE}",
        f"-test.timeout={_TIMEOUT_S}s",
    ]
    # Nothing is inherited: other KGO_ variables name other brokers, or change what is tested.
    environment = {"KGO_SEEDS": bootstrap, "KGO_TEST_RECORDS": str(records)}
    log = folder / "kgo.log"
    with log.open("wb") as output, (folder / "kgo-clients.log").open("wb") as errors:
        done = subprocess.run(command, cwd=folder, env=environment, stdout=output, stderr=errors)
    return Run(done.returncode, log.read_text(errors="replace"))


def _reaching(pattern: str) -> set[str]:
    """The functions that hold the pattern, or call one that does, however indirectly."""
    found: set[str] = set()
    while new := {name for name, text in _functions().items() if re.search(pattern, text)} - found:
        found |= new
        pattern = rf"(?<![.\w])({'|'.join(new)})\("
    return found


@functools.cache
def _functions() -> dict[str, str]:
    """The text of each function in the package's test files."""
    module = builds.franz_go_tests().parent
    listing = ["go", "list", "-f", "{{.Dir}}", builds.FRANZ_GO_PACKAGE]
    sources = Path(subprocess.check_output(listing, cwd=module, text=True).strip())
    texts = (path.read_text() for path in sources.glob("*_test.go"))
    return {it[1]: it[0] for text in texts for it in _FUNCTION.finditer(text)}
