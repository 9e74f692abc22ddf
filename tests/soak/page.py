"""One parsed scrape. Prometheus's own parser reads each series the first time that it is seen."""

import math
import re
from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?(e[-+]?[0-9]+)?")


class CheckError(Exception):
    """A check has failed. The arguments are what went wrong, and then the evidence."""


class Series(NamedTuple):
    name: str
    labels: dict[str, str]
    identity: tuple[str, frozenset[tuple[str, str]]]
    # The GPU's index and the slice's id.
    device: tuple[int, int | None] | None


class Sample(NamedTuple):
    series: Series
    value: float
    line: str


class Samples(dict[str, list[Sample]]):
    """The samples of one device, or of the node, by name."""

    def find(self, name: str, **labels: str) -> Sample | None:
        wanted = labels.items()
        return next((e for e in self.get(name, ()) if wanted <= e.series.labels.items()), None)

    def value(self, name: str, **labels: str) -> float | None:
        return found.value if (found := self.find(name, **labels)) else None


class Page:
    def __init__(self, body: bytes) -> None:
        """Parse the body of a scrape. Raises CheckError."""
        self.body = body
        self.node = Samples()
        self.gpus: dict[int, dict[int | None, Samples]] = defaultdict(lambda: defaultdict(Samples))
        self.counters: list[Sample] = []
        *lines, rest = body.decode().split("\n")
        if rest:
            raise CheckError("the page is cut off", rest)
        seen: set[object] = set()
        family = kind = ""
        for line in lines:
            if line.startswith("# HELP "):
                continue
            if line.startswith("# TYPE "):
                family, kind = line.split()[2:]
                identity: object = family
            else:
                sample = self._enter(line, family)
                identity = sample.series.identity
                if kind == "counter":
                    self.counters.append(sample)
            if identity in seen:
                raise CheckError("a series or family appears twice", line)
            seen.add(identity)
        self.size = len(seen)

    def of_gpu(self, index: int) -> Samples:
        return self.gpus.get(index, {}).get(None, Samples())

    def _enter(self, line: str, family: str) -> Sample:
        head, _, number = line.rpartition(" ")
        series = _series(head)
        if not (_NUMBER.fullmatch(number) and math.isfinite(value := float(number))):
            raise CheckError("a value is not a number", line)
        if series.name != family:
            raise CheckError("a series is outside its family", line)
        home = self.gpus[series.device[0]][series.device[1]] if series.device else self.node
        home.setdefault(series.name, []).append(sample := Sample(series, value, line))
        return sample


@lru_cache(maxsize=20_000)
def _series(head: str) -> Series:
    try:
        (family,) = text_string_to_metric_families(f"{head} 0\n")
        ((name, labels, *_),) = family.samples
        gi = int(labels["GPU_I_ID"]) if "GPU_I_ID" in labels else None
        device = (int(labels["gpu"]), gi) if "gpu" in labels else None
    except ValueError as error:
        raise CheckError(f"a series does not parse ({error})", head) from None
    # To Prometheus, an empty label is none.
    return Series(name, labels, (name, frozenset(e for e in labels.items() if e[1])), device)
