"""The findings of `doctor`. The names are those of its JSON, so none may be changed or removed."""

from enum import StrEnum

from msgspec import Struct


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
