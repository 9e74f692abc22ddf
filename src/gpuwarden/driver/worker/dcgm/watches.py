"""Keeps the engine's watches as they are wanted."""

from collections.abc import Sequence
from typing import NamedTuple

from gpuwarden.driver.worker.dcgm.engine import DcgmError, Engine, Entity

_RETRY = 10.0


class Wish(NamedTuple):
    """With another `mark` it is watched anew."""

    entities: tuple[Entity, ...]
    fields: tuple[int, ...]
    mark: object = None


class Watches:
    def __init__(self, engine: Engine, period: float) -> None:
        self.problems: dict[Wish, DcgmError] = {}
        self._engine = engine
        self._period = period
        self._groups: dict[Wish, list[int]] = {}
        self._field_groups: dict[tuple[int, ...], int] = {}
        self._retry_at: dict[Wish, float] = {}

    def keep(self, wishes: Sequence[Wish], now: float) -> None:
        """DCGM has 64 groups, so the first wishes count most."""
        for wish in list(self._groups):
            if wish not in wishes or now >= self._retry_at.get(wish, now + 1):
                self._end(wish)
        for fields in self._field_groups.keys() - {wish.fields for wish in wishes}:
            self._engine.destroy_field_group(self._field_groups.pop(fields))
        for wish in wishes:
            if wish not in self._groups:
                self._groups[wish] = []
                self._begin(wish, wish.entities)
                if wish in self.problems:
                    self._retry_at[wish] = now + _RETRY

    def _begin(self, wish: Wish, entities: Sequence[Entity]) -> None:
        engine, group = self._engine, None
        try:
            if wish.fields not in self._field_groups:
                self._field_groups[wish.fields] = engine.new_field_group(wish.fields)
            group = engine.new_group(entities)
            engine.watch(group, self._field_groups[wish.fields], self._period)
            self._groups[wish].append(group)
        except DcgmError as error:
            if group is not None:
                engine.destroy_group(group)
            self.problems[wish] = error
            # A watch fails as a whole, so the entity at fault is singled out.
            if half := len(entities) // 2:
                self._begin(wish, entities[:half])
                self._begin(wish, entities[half:])

    def _end(self, wish: Wish) -> None:
        for group in self._groups.pop(wish):
            self._engine.unwatch(group, self._field_groups[wish.fields])
            self._engine.destroy_group(group)
        self.problems.pop(wish, None)
        self._retry_at.pop(wish, None)
