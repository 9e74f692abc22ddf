"""The log's notices and the findings of `doctor`, whose names are fixed by its JSON."""

import logging
from collections.abc import Iterable, Iterator
from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct

MORE_RIGHTS = (
    "the agent must run as root with CAP_SYS_ADMIN and the mig/monitor capability "
    "(the chart's placements.enabled, or NVIDIA_MIG_MONITOR_DEVICES=all in another container)"
)
SEE_LOG = "see the agent's log and the kernel log"
SEE_DOCTOR = "run 'gpuwarden doctor' to find out more"
WAIT_FOR_REPAIR = "wait until the repair has ended"


class Level(StrEnum):
    OK = "ok"
    # Something is missing that the operator may have chosen to do without, or cannot have.
    NOTE = "note"
    PROBLEM = "problem"


class Area(StrEnum):
    DRIVER = "driver"
    RIGHTS = "rights"
    GPUS = "gpus"
    FIELDS = "fields"
    PROFILING = "profiling"
    SOURCES = "sources"
    CLAIMS = "claims"
    USERS = "users"


class Finding(Struct, frozen=True):
    """One result of `doctor`. `steps` lists the evidence that led to it."""

    level: Level
    area: Area
    text: str
    # Empty only at the level ok.
    remedy: str = ""
    steps: tuple[str, ...] = ()


def finding_of(level: Level, area: Area, message: str, otherwise: str) -> Finding:
    """Make a finding from a message "cause; remedy". `otherwise` stands in for a missing remedy."""
    cause, _, remedy = message.partition("; ")
    return Finding(level, area, cause, remedy or otherwise)


class Notice(NamedTuple):
    """A condition, logged once when it begins. `key` stays the same while it lasts.

    A notice without a text means that it is unknown whether the condition has ended.
    """

    key: tuple[object, ...]
    level: int = logging.INFO
    text: str = ""
    # Logged when the condition ends.
    resolved_text: str = ""
    # How soon a condition that comes and goes is logged again.
    quiet_seconds: float = 600.0


def warning(text: str) -> Notice:
    return Notice((text,), logging.WARNING, text)


def note(text: str) -> Notice:
    return Notice((text,), logging.INFO, text)


def from_notices(area: Area, notices: Iterable[Notice]) -> Iterator[Finding]:
    """Turn the log's warnings into problems, and its other notices into notes."""
    for notice in notices:
        level = Level.PROBLEM if notice.level >= logging.WARNING else Level.NOTE
        yield finding_of(level, area, notice.text, SEE_LOG)
