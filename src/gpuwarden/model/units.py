"""Units: which raw readings can be true, and how they convert to what is served."""

import math
from collections.abc import Callable
from enum import StrEnum
from typing import Any

from msgspec import Struct


class Drop(StrEnum):
    """Why a reading gave no value."""

    NO_BASELINE = "no_baseline"
    SAMPLE_FAILED = "sample_failed"
    METRIC_ERROR = "metric_error"
    READ_FAILED = "read_failed"
    NOT_FINITE = "not_finite"
    SENTINEL = "sentinel"
    OUT_OF_RANGE = "out_of_range"
    STALE = "stale"
    STUCK = "stuck"
    GHOST = "ghost"


NVML_DROPS = tuple(why for why in Drop if why not in (Drop.STALE, Drop.STUCK, Drop.GHOST))


class InvalidReadingError(Exception):
    """The driver answered, but the answer cannot be true."""

    def __init__(self, reason: Drop) -> None:
        self.reason = reason


# "Not available" as NVML writes it, in both widths; a double rounds the wider one up to 2**64.
_SENTINELS = frozenset({2**32 - 1, 2**64 - 1, 2**64})


class Unit(Struct, frozen=True):
    """A field's unit. `low`, `high` and `overshoot` apply to the raw reading, before `convert`."""

    label: str
    convert: Callable[[Any], int | float] | None = None
    low: float = 0
    high: float = 2**63 - 2**10
    overshoot: float = 0
    # What a GPU without this sensor reads.
    blank: int | None = None

    def value_of(self, raw: int | float) -> int | float:
        """Check and convert a reading. Raises InvalidReadingError."""
        if raw in _SENTINELS:
            raise InvalidReadingError(Drop.SENTINEL)
        if not self.low <= raw <= self.high:
            if not self.high < raw <= self.high + self.overshoot:
                raise InvalidReadingError(
                    Drop.OUT_OF_RANGE if math.isfinite(raw) else Drop.NOT_FINITE
                )
            raw = self.high
        return self.convert(raw) if self.convert else raw


TEXT = Unit("text")
NUMBER = Unit("number")
STATUS_CODE = Unit("number", low=-1000, high=0)
COUNT = Unit("count", int)
FLAG = Unit("0 or 1", high=1)
PERFORMANCE_STATE = Unit("0 to 15", high=15)
LEVEL = Unit("number", high=255)
NANOSECONDS = Unit("ns")
MILLISECONDS = Unit("ms")
SECONDS = Unit("s")
SECONDS_OF_MS = Unit("s", lambda milliseconds: milliseconds / 1000)
SECONDS_OF_NS = Unit("s", lambda nanoseconds: nanoseconds / 1e9)

MEGAHERTZ = Unit("MHz", high=100_000)
HERTZ = Unit("Hz", lambda megahertz: megahertz * 1_000_000, high=100_000)

CELSIUS = Unit("°C", high=200, blank=0)
CELSIUS_MARGIN = Unit("°C", low=-200, high=200)

WATTS = Unit("W", lambda milliwatts: milliwatts / 1000, high=100_000_000)
WHOLE_WATTS = Unit("W", lambda milliwatts: milliwatts // 1000, high=100_000_000)
PLAIN_WATTS = Unit("W", high=100_000)
MILLIWATTS_PER_SECOND = Unit("mW/s")
MILLIJOULES = Unit("mJ")
JOULES = Unit("J", lambda millijoules: millijoules // 1000)

BYTES = Unit("bytes", int)
MEBIBYTES = Unit("MiB", lambda size: size // 2**20)

PERCENT = Unit("percent", int, high=100)
FRACTIONAL_PERCENT = Unit("percent", high=100)
FAN_PERCENT = Unit("percent", high=1000)  # of the rated maximum, which a fan may exceed
RATIO = Unit("ratio", high=1)
RATIO_OF_FAN_PERCENT = Unit("ratio", lambda percent: percent / 100, high=1000)
RATIO_OF_PERCENT = Unit("ratio", lambda percent: round(percent / 100, 6), high=100, overshoot=5)
# Four bits of mantissa above eight of exponent. NVIDIA's mock sends them as a double.
BIT_ERROR_RATIO = Unit("ratio", lambda raw: (int(raw) >> 8 & 0xF) * 10.0 ** -(int(raw) & 0xFF))

# No link moves 16 TiB a second.
BYTES_PER_SECOND_OF_MIB = Unit("bytes/s", lambda rate: int(rate * 2**20), high=2**24)
BYTES_PER_SECOND_OF_KIB = Unit("bytes/s", lambda rate: int(rate * 2**10), high=2**34)
BYTES_PER_SECOND_OF_MB = Unit("bytes/s", lambda rate: rate * 10**6, high=2**24)
MEGABYTES_PER_SECOND = Unit("MB/s", high=2**24)
THOUSAND_KIB_PER_SECOND = Unit("1000 KiB/s", lambda rate: int(rate / 1000), high=2**34)
