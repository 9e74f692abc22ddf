"""Reads the fields of each NVLink of a GPU from an engine, to which each link is an entity."""

import math
import time
from collections.abc import Callable, Iterable

from gpuwarden.driver.worker.dcgm import abi
from gpuwarden.driver.worker.dcgm.engine import DcgmError, Engine, Entity
from gpuwarden.driver.worker.dcgm.reader import EntityReader
from gpuwarden.driver.worker.dcgm.watches import EntityTarget, ids_of
from gpuwarden.driver.worker.library import parse_version
from gpuwarden.driver.worker.read_result import ReadResult
from gpuwarden.model.devices import Gpu
from gpuwarden.model.field import Field
from gpuwarden.model.sample import NO_LINK_UP

_FIRST_RELEASE = (4, 6)
_STATE = 1508
# For this field alone DCGM counts the links from 1, so its values would be on the wrong links.
_XMIT_WAIT = 1509
_LIST_AGAIN = 30.0


class GpuLinks:
    """Follows the links: the state of each, and the other fields of those that have been up."""

    def __init__(self, engine: Engine, new_reader: Callable[[], EntityReader]) -> None:
        self._engine, self._new_reader = engine, new_reader
        # By GPU and link, whether it has been up.
        self._links: dict[tuple[int, int], bool] = {}
        self._listed_at = -math.inf
        self._readers: dict[tuple[Entity, str], EntityReader] = {}

    def why_lacking(self, field: Field) -> str:
        if parse_version(self._engine.version) < _FIRST_RELEASE:
            return "the fields of each link need DCGM 4.6"
        return "DCGM numbers the links differently for it" if field.id == _XMIT_WAIT else ""

    def targets(self, gpu: Gpu, fields: list[Field]) -> dict[int, EntityTarget]:
        """Plan what to read of each link of the GPU, by the link's number."""
        self._list()
        found = {}
        for (index, link), has_been_up in self._links.items():
            own = [each for each in fields if has_been_up or each.id == _STATE]
            if index == gpu.index and own:
                entity = abi.LINK, abi.GPU | link << 8 | index << 24
                reader = self._readers.get((entity, gpu.uuid)) or self._new_reader()
                self._readers[entity, gpu.uuid] = reader
                found[link] = EntityTarget(entity, gpu, None, reader, own, [], {})
        return found

    def read(
        self,
        targets: dict[int, EntityTarget],
        fields: Iterable[Field],
        result: ReadResult,
        skew: float,
    ) -> None:
        """Add the links' values to the result of their GPU."""
        values: dict[str, dict[int, int | float]] = {}
        result.omit(fields, NO_LINK_UP)
        for link, target in targets.items():
            own = ReadResult()
            try:
                answers = self._engine.read(target.entity, ids_of(target.plain))
            except DcgmError as error:
                result.omit(target.plain, str(error))
                continue
            target.reader.read(target.plain, answers, own, skew)
            result.absent |= own.absent
            result.dropped += own.dropped
            for name, value in own.values.items():
                if isinstance(value, int | float):
                    values.setdefault(name, {})[link] = value
        for name, by_link in values.items():
            result.values[name] = by_link
            del result.absent[name]

    def _list(self) -> None:
        if time.monotonic() < self._listed_at + _LIST_AGAIN:
            return
        self._listed_at = time.monotonic()
        try:
            states = self._engine.gpu_link_states()
        except DcgmError:  # the links stay as they were, and the GPUs' own values go on
            return
        for key, state in states.items():
            if state:
                self._links[key] = state == abi.LINK_UP or self._links.get(key, False)
