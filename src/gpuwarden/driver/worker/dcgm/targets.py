"""What to read of each device, and the watches that this takes."""

from collections import defaultdict
from typing import NamedTuple

from gpuwarden.driver.worker.dcgm import abi
from gpuwarden.driver.worker.dcgm.engine import Entity, chunks
from gpuwarden.driver.worker.dcgm.reader import EntityReader
from gpuwarden.driver.worker.dcgm.values import dcgm_id
from gpuwarden.driver.worker.dcgm.watches import Wish
from gpuwarden.model.devices import Gpu, Slice
from gpuwarden.model.field import Field

XID = 230
# Events fill that field. Sampling it could only bury the XID under the blank of a lost GPU.
_XID_PERIOD = 3600.0


class Target(NamedTuple):
    """A GPU or slice, with the fields to read of it."""

    entity: Entity
    gpu: Gpu
    part: Slice | None
    reader: EntityReader
    plain: list[Field]
    profiled: list[Field]
    # By name, why a field that was asked for is not read.
    lacking: dict[str, str]
    # DCGM files a slice's XIDs under its compute instances.
    xid_bearers: tuple[Entity, ...] = ()


def wishes_for(targets: list[Target], period: float) -> list[Wish]:
    """All clients of an engine share 64 groups, so devices that are alike share one."""
    plain: dict[tuple[int, ...], list[Target]] = defaultdict(list)
    # Activity has a group for each GPU, since watching a device anew costs its group a window.
    activity: dict[tuple[int, tuple[int, ...]], list[Target]] = defaultdict(list)
    traffic: dict[tuple[int, ...], list[Target]] = defaultdict(list)
    for each in targets:
        plain[tuple(n for n in ids_of(each.plain) if n != XID)].append(each)
        if any(field.is_activity for field in each.profiled):
            activity[each.gpu.index, ids_of(each.profiled)].append(each)
        else:
            traffic[ids_of(each.profiled)].append(each)
    wishes = [
        Wish(tuple(e.entity for e in some), ids, period, tuple(e.part for e in some))
        for fields, those in plain.items()
        for ids in chunks(fields, abi.MAX_FIELDS)
        for some in chunks(those, abi.MAX_ENTITIES)
    ]
    bearers = [
        entity for e in targets if XID in ids_of(e.plain) for entity in (e.entity, *e.xid_bearers)
    ]
    layout = tuple(each.part for each in targets)
    for some in chunks(bearers, abi.MAX_ENTITIES):
        wishes.append(Wish(some, (XID,), _XID_PERIOD, layout))
    # Should groups run out, slices matter more than the traffic of their GPUs.
    for those in (*activity.values(), *traffic.values()):
        entities = tuple(each.entity for each in those)
        mark = tuple((each.part, each.reader.generation) for each in those)
        for ids in chunks(ids_of(those[0].profiled), abi.MAX_PROFILED_FIELDS):
            wishes.append(Wish(entities, ids, period, mark))
    return wishes


def ids_of(fields: list[Field]) -> tuple[int, ...]:
    return tuple(sorted({number for field in fields if (number := dcgm_id(field))}))
