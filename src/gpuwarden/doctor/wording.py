"""What the findings of all areas share."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from gpuwarden.model.diagnosis import Area, Finding, Level, finding_of
from gpuwarden.model.notices import Notice
from gpuwarden.model.snapshot import Device

SEE_LOG = "see the agent's log and the kernel's"


def from_notices(area: Area, notices: Iterable[Notice]) -> Iterator[Finding]:
    for notice in notices:
        level = Level.PROBLEM if notice.level >= logging.WARNING else Level.NOTE
        yield finding_of(level, area, notice.text, SEE_LOG)


def titles(devices: Sequence[Device]) -> str:
    """Such as: GPU 0, 2 and GPU 1 slice 7, 8."""
    boards = [str(each.gpu.index) for each in devices if not each.slice]
    groups = [f"GPU {', '.join(boards)}"] if boards else []
    slices = [(each.gpu.index, str(each.slice.instance_id)) for each in devices if each.slice]
    for index, group in groupby(slices, lambda each: each[0]):
        groups.append(f"GPU {index} slice {', '.join(number for _, number in group)}")
    return " and ".join(groups)
