"""Who the engine's entities are. Its ids for slices change with the layout."""

import contextlib
from collections import defaultdict
from typing import NamedTuple

from gpuwarden.driver.worker.dcgm import abi
from gpuwarden.driver.worker.dcgm.engine import DcgmError, Engine, Entity
from gpuwarden.driver.worker.dcgm.values import reading_of
from gpuwarden.model.devices import Gpu, Slice

_NAME, _UUID, _MINOR, _BUS_ID, _MOST_SLICES = 50, 54, 55, 57, 69


class Board(NamedTuple):
    gpu: Gpu
    # By entity id.
    slices: dict[int, Slice]
    members: dict[int, tuple[Entity, ...]]


class Directory:
    def __init__(self, engine: Engine) -> None:
        self.layout_problem = ""
        self._engine = engine
        self._gpus: dict[int, tuple[Gpu, int]] = {}

    def boards(self) -> list[Board]:
        """Raises DcgmError."""
        try:
            nodes, self.layout_problem = self._engine.hierarchy(), ""
        except DcgmError as error:
            nodes, self.layout_problem = [], str(error)
        filled: dict[int, tuple[Entity, ...]] = defaultdict(tuple)
        for node in nodes:
            if node.entity.group == abi.COMPUTE_INSTANCE:
                filled[node.parent.id] += ((abi.COMPUTE_INSTANCE, node.entity.id),)
        nodes = [e for e in nodes if e.entity.group == abi.GPU_INSTANCE and e.entity.id in filled]
        found = []
        for number in self._engine.gpu_ids():
            gpu, most = self._gpu(number)
            own = [node for node in nodes if node.gpu_uuid.decode(errors="replace") == gpu.uuid]
            if own and not most:  # it is 0 while MIG is off
                most = int(self._ask((abi.GPU, number), _MOST_SLICES).get(_MOST_SLICES, 0))
                self._gpus[number] = gpu, most
            found.append(
                Board(gpu, {node.entity.id: self._slice(node, most) for node in own}, filled)
            )
        return found

    def _gpu(self, number: int) -> tuple[Gpu, int]:
        if number not in self._gpus:
            told = self._ask((abi.GPU, number), _NAME, _UUID, _MINOR, _BUS_ID, _MOST_SLICES)
            if _UUID not in told:
                return Gpu(number), 0
            uuid, bus_id, model = (told.get(each, "") for each in (_UUID, _BUS_ID, _NAME))
            gpu = Gpu(number, uuid, bus_id, model, int(told[_MINOR]) if _MINOR in told else None)
            self._gpus[number] = gpu, int(told.get(_MOST_SLICES, 0))
        return self._gpus[number]

    def _slice(self, node: abi.Node, most: int) -> Slice:
        """Asked each time, since the same node can stand for a slice in another place."""
        told = self._ask((abi.GPU_INSTANCE, node.entity.id), _NAME, _UUID)
        uuids = tuple(each for each in [told.get(_UUID, "")] if each.startswith("MIG-"))
        name = told.get(_NAME, "")
        return Slice(node.instance_id, uuids, name, node.slices / most if most else None)

    def _ask(self, entity: Entity, *fields: int) -> dict[int, str]:
        with contextlib.suppress(DcgmError):
            answers = self._engine.read(entity, fields, live=True)
            return {f: str(told) for f, e in answers.items() if (told := reading_of(e)) is not None}
        return {}
