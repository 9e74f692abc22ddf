"""A lasting condition that the log and `doctor` report."""

import logging
from typing import NamedTuple

MORE_RIGHTS = (
    "the agent must run as root with CAP_SYS_ADMIN and the mig/monitor capability "
    "(the chart's placements.enabled, or NVIDIA_MIG_MONITOR_DEVICES=all in another container)"
)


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
