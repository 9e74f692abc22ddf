"""A metrics page as series, and how a replay's page differs from the recorded one."""

import functools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from gpuwarden.model import catalogue

READ_TIME = "gpuwarden_device_read_timestamp_seconds"
# What NVML's answers alone decide, besides DCGM_FI_*. The rest depends on time or on schedulers.
_STEADY = (
    "gpuwarden_device_info",
    "gpuwarden_device_up",
    "gpuwarden_device_share_ratio",
    "gpuwarden_device_memory_total_bytes",
)
_FROM_NVML = (
    *_STEADY,
    "gpuwarden_device_memory_used_bytes",
    "gpuwarden_board_energy_joules_total",
    "gpuwarden_profiling_state",
)
_KEY_LABELS = ("gpu", "UUID", "GPU_I_ID", "nvlink", "state")
# With DCGM_FI_*, these describe a device. All other labels name the node or an owner.
_DESCRIPTIVE_LABELS = {
    *("pci_bus_id", "device", "modelName", "model", "minor", "GPU_I_PROFILE", "mig_uuid"),
    *("profile", "profile_id", "placement_start", "placement_size"),
}
# Stands for the descriptive labels, which a device's DCGM_FI_* series all repeat.
_LABELS = "DCGM_FI_labels"
# The agent divides a counter's growth by its own clock's, and a busy machine delays that.
_RATES = {name for name, e in catalogue.BY_SPELLING.items() if e.is_average and not e.is_profiled}
_RATE_TOLERANCE = 0.5


class Series(NamedTuple):
    name: str
    labels: dict[str, str]
    value: float

    @property
    def identity(self) -> tuple[str, frozenset[tuple[str, str]]]:
        return self.name, frozenset(self.labels.items())

    def __str__(self) -> str:
        escapes = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})
        labels = ",".join(f'{k}="{text.translate(escapes)}"' for k, text in self.labels.items())
        return f"{self.name}{{{labels}}} {self.value!r}"


@functools.lru_cache(maxsize=20_000)  # the parser is slow, and most lines stay the same
def _parse(line: str) -> list[Series]:
    """Parse one line. Without a TYPE line, the parser leaves the names of counters alone."""
    families = text_string_to_metric_families(line)
    return [Series(e.name, e.labels, e.value) for family in families for e in family.samples]


class Page:
    """The series of a metrics page."""

    def __init__(self, lines: Iterable[str]) -> None:
        self.series = [each for line in lines if not line.startswith("#") for each in _parse(line)]

    def find(self, name: str, **labels: str | None) -> list[Series]:
        """Return the series with these labels. None stands for a label that the series lacks."""
        return [
            each
            for each in self.series
            if each.name == name and all(each.labels.get(k) == text for k, text in labels.items())
        ]

    def value(self, name: str, **labels: str | None) -> float | None:
        return next((each.value for each in self.find(name, **labels)), None)

    @property
    def read_times(self) -> list[float]:
        return [each.value for each in self.find(READ_TIME)]

    def device_series(self) -> list[Series]:
        """The series that a replay must give again, without the node's and owners' labels."""
        found = []
        for each in self.series:
            key = {name: text for name, text in each.labels.items() if name in _KEY_LABELS}
            more = {
                name: text
                for name, text in each.labels.items()
                if name in _DESCRIPTIVE_LABELS or name.startswith("DCGM_FI_")
            }
            if each.name in (*_FROM_NVML, _LABELS):
                found.append(each._replace(labels=key | more))
            elif each.name.startswith("DCGM_FI_"):
                device = {name: text for name, text in key.items() if name != "nvlink"}
                found += [Series(_LABELS, device | more, 1)] if more else []
                found.append(each._replace(labels=key))
        return list({each.identity: each for each in found}.values())


def differences(recorded: Page, replayed: Page, *, exact: bool) -> Iterator[str]:
    """Yield how a replayed page differs. Unless `exact`, only steady values are compared."""
    theirs = {each.identity: each for each in replayed.device_series()}
    for ours in recorded.device_series():
        again = theirs.pop(ours.identity, None)
        tolerance = _RATE_TOLERANCE if ours.name in _RATES else 0
        if again is None:
            yield f"missing: {ours}"
        elif (exact or ours.name in _STEADY) and not math.isclose(
            ours.value, again.value, rel_tol=tolerance
        ):
            yield f"{ours} became {again.value!r}"
    if exact:
        yield from (f"new: {each}" for each in theirs.values())
