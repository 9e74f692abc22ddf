"""Works out which fields the engine must watch on which entities, and keeps them watched."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gpuwarden.driver.worker.dcgm import abi
from gpuwarden.driver.worker.dcgm.engine import DcgmError, Engine, Entity, chunks
from gpuwarden.driver.worker.dcgm.reader import EntityReader
from gpuwarden.driver.worker.dcgm.values import dcgm_id
from gpuwarden.model.devices import Gpu, Slice
from gpuwarden.model.field import Field

_RETRY = 10.0
XID = 230
# Events fill that field. Sampling it could only overwrite the XID with a lost GPU's blank.
_XID_PERIOD = 3600.0


class WatchRequest(NamedTuple):
    """Fields to sample on some entities. A change of `version` starts the watch again."""

    entities: tuple[Entity, ...]
    fields: tuple[int, ...]
    period: float
    version: object = None


@dataclass
class _Watch:
    groups: list[int] = field(default_factory=list)
    failed: dict[Entity, DcgmError] = field(default_factory=dict)
    retry_at: float = math.inf


class Watches:
    """The watches that this worker has in the engine."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._watches: dict[WatchRequest, _Watch] = {}
        self._field_groups: dict[tuple[int, ...], int] = {}

    def keep(self, requests: Sequence[WatchRequest], now: float) -> None:
        """Begin and end watches to match. If groups run out, the first requests have priority."""
        for request in self._watches.keys() - requests:
            for group in self._watches.pop(request).groups:
                self._engine.unwatch(group, self._field_groups[request.fields])
                self._engine.destroy_group(group)
        for fields in self._field_groups.keys() - {request.fields for request in requests}:
            self._engine.destroy_field_group(self._field_groups.pop(fields))
        for request in requests:
            if (watch := self._watches.get(request)) is None:
                watch = self._watches[request] = _Watch()
                wanted = request.entities
            elif now >= watch.retry_at:
                # Only those that failed, since a new watch costs the others a window.
                wanted, watch.failed = tuple(watch.failed), {}
            else:
                continue
            self._begin(request, wanted)
            watch.retry_at = now + _RETRY if watch.failed else math.inf

    def problem(self, entity: Entity, fields: Sequence[int]) -> DcgmError | None:
        """Return the error for which some of these fields are not watched on the entity, if any."""
        for request, watch in self._watches.items():
            if entity in watch.failed and not set(fields).isdisjoint(request.fields):
                return watch.failed[entity]
        return None

    def _begin(self, request: WatchRequest, entities: Sequence[Entity]) -> None:
        engine, watch, group = self._engine, self._watches[request], None
        try:
            if request.fields not in self._field_groups:
                self._field_groups[request.fields] = engine.new_field_group(request.fields)
            group = engine.new_group(entities)
            engine.watch(group, self._field_groups[request.fields], request.period)
            watch.groups.append(group)
        except DcgmError as error:
            if group is not None:
                engine.destroy_group(group)
            # A watch fails as a whole, so the entity at fault is singled out.
            if (half := len(entities) // 2) and error.status != abi.LIMIT_REACHED:
                self._begin(request, entities[:half])
                self._begin(request, entities[half:])
            else:
                watch.failed |= dict.fromkeys(entities, error)


class EntityTarget(NamedTuple):
    """A GPU, slice or link, with the fields to read of it."""

    entity: Entity
    gpu: Gpu
    part: Slice | None
    reader: EntityReader
    plain: list[Field]
    profiled: list[Field]
    # By name, why a field that was asked for is not read.
    lacking: dict[str, str]
    # DCGM files a slice's XIDs under its compute instances.
    xid_entities: tuple[Entity, ...] = ()
    # A GPU's fields that are read of each of its links.
    per_link: tuple[Field, ...] = ()


def watch_requests(
    targets: list[EntityTarget], period: float, periods: Mapping[int, float]
) -> list[WatchRequest]:
    """Plan the watches. Similar devices share a group, since all clients together get only 64.

    `periods` has the period of each field id that is sampled less often than the others.
    """
    plain: dict[tuple[float, tuple[int, ...]], list[EntityTarget]] = defaultdict(list)
    # Activity has a group for each GPU, since a new watch costs its group a window.
    activity: dict[tuple[int, tuple[int, ...]], list[EntityTarget]] = defaultdict(list)
    traffic: dict[tuple[int, ...], list[EntityTarget]] = defaultdict(list)
    for each in targets:
        own = {n: periods.get(n, period) for n in ids_of(each.plain) if n != XID}
        for pace in set(own.values()):
            plain[pace, tuple(n for n in own if own[n] == pace)].append(each)
        if any(field.is_activity for field in each.profiled):
            activity[each.gpu.index, ids_of(each.profiled)].append(each)
        else:
            traffic[ids_of(each.profiled)].append(each)
    of_plain = [
        WatchRequest(tuple(e.entity for e in some), ids, pace, tuple(e.part for e in some))
        for (pace, fields), those in plain.items()
        for ids in chunks(fields, abi.MAX_FIELDS)
        for some in chunks(those, abi.MAX_ENTITIES)
    ]
    requests = [each for each in of_plain if each.period == period]
    xid_entities = [
        entity for e in targets if XID in ids_of(e.plain) for entity in (e.entity, *e.xid_entities)
    ]
    layout = tuple(each.part for each in targets)
    for some in chunks(xid_entities, abi.MAX_ENTITIES):
        requests.append(WatchRequest(some, (XID,), _XID_PERIOD, layout))
    # Should groups run out, slices matter more than the traffic of their GPUs.
    for those in (*activity.values(), *traffic.values()):
        entities = tuple(each.entity for each in those)
        version = tuple((each.part, each.reader.generation) for each in those)
        for ids in chunks(ids_of(those[0].profiled), abi.MAX_PROFILED_FIELDS):
            requests.append(WatchRequest(entities, ids, period, version))
    return requests + [each for each in of_plain if each.period != period]


def ids_of(fields: list[Field]) -> tuple[int, ...]:
    return tuple(sorted({number for field in fields if (number := dcgm_id(field))}))
