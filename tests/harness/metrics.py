"""What `/metrics` says."""

import json
import re
import urllib.request

_SAMPLE = re.compile(r"(\w+)(?:\{(.*)\})? (\S+)")
_LABEL = re.compile(r'(\w+)=("(?:[^"\\]|\\.)*")')


def get(url: str) -> str:
    """A server that is not there fails an assertion, so that `eventually` can wait for it."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(url, timeout=30) as answer:
            return answer.read().decode()
    except OSError as error:
        raise AssertionError(f"{url}: {error}") from error


class Page:
    """One scrape of each of these addresses."""

    def __init__(self, *addresses: str):
        self.text = "".join(get(f"http://{address}/metrics") for address in addresses)
        self._samples = []
        for line in self.text.split("\n"):
            if line and not line.startswith("#"):
                name, labels, value = _SAMPLE.fullmatch(line).groups("")
                labels = {key: json.loads(it, strict=False) for key, it in _LABEL.findall(labels)}
                self._samples.append((name, labels, float(value)))

    def series(self, name: str, **wanted: object) -> list[tuple[dict[str, str], float]]:
        return [
            (labels, value)
            for found, labels, value in self._samples
            if found == name and all(labels.get(key) == str(it) for key, it in wanted.items())
        ]

    def total(self, name: str, **wanted: object) -> float:
        found = self.series(name, **wanted)
        assert found, f"no {name} has {wanted}"
        return sum(value for _, value in found)

    def value(self, name: str, **wanted: object) -> float:
        found = self.series(name, **wanted)
        assert len(found) == 1, f"{name} with {wanted}: {found}"
        return found[0][1]
