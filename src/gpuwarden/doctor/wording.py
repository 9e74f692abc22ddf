"""Wording that the findings of several areas share."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from gpuwarden.model.diagnosis import Area, Finding, Level, finding_of
from gpuwarden.model.notices import Notice
from gpuwarden.model.snapshot import Device

SEE_LOG = "see the agent's log and the kernel log"


def from_notices(area: Area, notices: Iterable[Notice]) -> Iterator[Finding]:
    """Turn the log's warnings into problems, and its other notices into notes."""
    for notice in notices:
        level = Level.PROBLEM if notice.level >= logging.WARNING else Level.NOTE
        yield finding_of(level, area, notice.text, SEE_LOG)


def titles(devices: Sequence[Device]) -> str:
    """Name devices briefly, as in: GPU 0, 2 and GPU 1 slice 7, 8."""
    gpus = [str(each.gpu.index) for each in devices if not each.slice]
    groups = [f"GPU {', '.join(gpus)}"] if gpus else []
    slices = [(each.gpu.index, str(each.slice.instance_id)) for each in devices if each.slice]
    for index, group in groupby(slices, lambda each: each[0]):
        groups.append(f"GPU {index} slice {', '.join(number for _, number in group)}")
    return " and ".join(groups)
