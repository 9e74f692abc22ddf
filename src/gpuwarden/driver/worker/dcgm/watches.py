"""Keeps the engine's watches as they are wanted."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gpuwarden.driver.worker.dcgm import abi
from gpuwarden.driver.worker.dcgm.engine import DcgmError, Engine, Entity

_RETRY = 10.0


class Wish(NamedTuple):
    """Fields to sample on some entities. With another `mark` they are watched anew."""

    entities: tuple[Entity, ...]
    fields: tuple[int, ...]
    period: float
    mark: object = None


@dataclass
class _Watch:
    groups: list[int] = field(default_factory=list)
    failed: dict[Entity, DcgmError] = field(default_factory=dict)
    retry_at: float = math.inf


class Watches:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._watches: dict[Wish, _Watch] = {}
        self._field_groups: dict[tuple[int, ...], int] = {}

    def keep(self, wishes: Sequence[Wish], now: float) -> None:
        """Begin and end watches to match. Should groups run out, the first wishes count most."""
        for wish in self._watches.keys() - wishes:
            for group in self._watches.pop(wish).groups:
                self._engine.unwatch(group, self._field_groups[wish.fields])
                self._engine.destroy_group(group)
        for fields in self._field_groups.keys() - {wish.fields for wish in wishes}:
            self._engine.destroy_field_group(self._field_groups.pop(fields))
        for wish in wishes:
            if (watch := self._watches.get(wish)) is None:
                watch = self._watches[wish] = _Watch()
                wanted = wish.entities
            elif now >= watch.retry_at:
                # Only those that failed, since a new watch costs the others a window.
                wanted, watch.failed = tuple(watch.failed), {}
            else:
                continue
            self._begin(wish, wanted)
            watch.retry_at = now + _RETRY if watch.failed else math.inf

    def problem(self, entity: Entity, fields: Sequence[int]) -> DcgmError | None:
        """Why some of these fields are not watched on the entity, if so."""
        for wish, watch in self._watches.items():
            if entity in watch.failed and not set(fields).isdisjoint(wish.fields):
                return watch.failed[entity]
        return None

    def _begin(self, wish: Wish, entities: Sequence[Entity]) -> None:
        engine, watch, group = self._engine, self._watches[wish], None
        try:
            if wish.fields not in self._field_groups:
                self._field_groups[wish.fields] = engine.new_field_group(wish.fields)
            group = engine.new_group(entities)
            engine.watch(group, self._field_groups[wish.fields], wish.period)
            watch.groups.append(group)
        except DcgmError as error:
            if group is not None:
                engine.destroy_group(group)
            # A watch fails as a whole, so the entity at fault is singled out.
            if (half := len(entities) // 2) and error.status != abi.LIMIT_REACHED:
                self._begin(wish, entities[:half])
                self._begin(wish, entities[half:])
            else:
                watch.failed |= dict.fromkeys(entities, error)
