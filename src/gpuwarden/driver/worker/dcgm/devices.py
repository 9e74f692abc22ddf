"""Identifies the engine's GPUs and slices. The ids of slices change with the layout."""

import contextlib
from collections import defaultdict
from typing import NamedTuple

from gpuwarden.driver.worker.dcgm import abi
from gpuwarden.driver.worker.dcgm.engine import DcgmError, Engine, Entity, FieldValue
from gpuwarden.driver.worker.dcgm.values import blank_of, reading_of
from gpuwarden.model.devices import Gpu, Slice, Status

_NAME, _UUID, _MINOR, _BUS_ID, _MAX_SLICES = 50, 54, 55, 57, 69


class EngineGpu(NamedTuple):
    gpu: Gpu
    status: Status
    problem: str
    # By entity id, each slice and its compute instances.
    slices: dict[int, Slice]
    members: dict[int, tuple[Entity, ...]]
    layout_problem: str


class GpuDirectory:
    """Lists the engine's GPUs, and remembers what never changes about them."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._gpus: dict[int, Gpu] = {}
        self._max_slices: dict[Gpu, int] = {}

    def gpus(self) -> list[EngineGpu]:
        """List the GPUs with their present status and slices. Raises DcgmError."""
        try:
            nodes, unlisted = self._engine.hierarchy(), ""
        except DcgmError as error:
            nodes, unlisted = [], str(error)
        members: dict[int, tuple[Entity, ...]] = defaultdict(tuple)
        for node in nodes:
            if node.entity.group == abi.COMPUTE_INSTANCE:
                members[node.parent.id] += ((abi.COMPUTE_INSTANCE, node.entity.id),)
        nodes = [e for e in nodes if e.entity.group == abi.GPU_INSTANCE and e.entity.id in members]
        # Live, since the cache goes on with some values of a lost GPU.
        uuids = {
            number: self._read((abi.GPU, number), _UUID).get(_UUID)
            for number in self._engine.gpu_ids()
        }
        is_all_blank = len(uuids) > 1 and not any(map(reading_of, uuids.values()))
        found = []
        for number, uuid in uuids.items():
            gpu = self._gpu(number, reading_of(uuid))
            status, problem = self._status(gpu, uuid, is_all_blank=is_all_blank)
            own = [node for node in nodes if node.gpu_uuid.decode(errors="replace") == gpu.uuid]
            slices = {
                node.entity.id: part
                for node in own
                if (part := self._slice(gpu, node, members[node.entity.id]))
            }
            unnamed = "DCGM lists a slice that it cannot name" if len(slices) < len(own) else ""
            found.append(EngineGpu(gpu, status, problem, slices, members, unlisted or unnamed))
        return found

    def renumbered(self, gpus: list[EngineGpu]) -> set[tuple[str, int]]:
        """Return the GPU's UUID and the instance id of each slice that has lost its entity id."""
        listed = {
            (number, each.gpu.uuid, part.instance_id)
            for each in gpus
            for number, part in each.slices.items()
        }
        with contextlib.suppress(DcgmError):  # then none is sure
            listed -= {
                (node.entity.id, node.gpu_uuid.decode(errors="replace"), node.instance_id)
                for node in (self._engine.hierarchy() if listed else ())
                if node.entity.group == abi.GPU_INSTANCE
            }
        return {(uuid, instance_id) for _, uuid, instance_id in listed}

    def _gpu(self, number: int, uuid: object) -> Gpu:
        known = self._gpus.get(number, Gpu(number))
        if isinstance(uuid, str) and (uuid != known.uuid or not known.model):
            texts = self._ask((abi.GPU, number), _NAME, _MINOR, _BUS_ID)
            minor = int(texts[_MINOR]) if _MINOR in texts else None
            known = Gpu(number, uuid, texts.get(_BUS_ID, ""), texts.get(_NAME, ""), minor)
            self._gpus[number] = known
        return known

    def _status(
        self, gpu: Gpu, uuid: FieldValue | None, *, is_all_blank: bool
    ) -> tuple[Status, str]:
        known_as = self._engine.gpu_status(gpu.index)
        if known_as == abi.ENTITY_LOST:
            return Status.LOST, "DCGM has lost it"
        if known_as in abi.ENTITY_OUT_OF_REACH:
            return Status.UNREADABLE, f"DCGM lists it as {abi.ENTITY_OUT_OF_REACH[known_as]}"
        if reading_of(uuid):
            return Status.UP, ""
        # DCGM 3 has no other sign of a lost GPU. But if all GPUs are blank, the engine is at
        # fault, as it is after a refusal, which has a blank of another kind.
        if uuid and not uuid.status and blank_of(uuid) == 0 and not is_all_blank:
            return Status.LOST, "it does not answer DCGM"
        return Status.UNREADABLE, "DCGM cannot name it"

    def _slice(self, gpu: Gpu, node: abi.Node, members: tuple[Entity, ...]) -> Slice | None:
        """Identify a slice each time, since its node can later stand for another.

        Returns None if it has no UUID: DCGM lists a destroyed slice for another second.
        """
        texts = self._ask((abi.GPU_INSTANCE, node.entity.id), _NAME, _UUID)
        # A slice answers with the UUID of its first compute instance.
        answers = [texts, *(self._ask(member, _UUID) for member in members[1:])]
        uuids = tuple(each.get(_UUID, "") for each in answers)
        if not all(uuid.startswith("MIG-") for uuid in uuids):
            return None
        if not (maximum := self._max_slices.get(gpu)):  # it is 0 while MIG is off
            maximum = int(self._ask((abi.GPU, gpu.index), _MAX_SLICES).get(_MAX_SLICES, 0))
            self._max_slices[gpu] = maximum
        share = node.slices / maximum if maximum else None
        return Slice(node.instance_id, uuids, texts.get(_NAME, ""), share)

    def _ask(self, entity: Entity, *fields: int) -> dict[int, str]:
        answers = self._read(entity, *fields)
        return {f: str(texts) for f, e in answers.items() if (texts := reading_of(e)) is not None}

    def _read(self, entity: Entity, *fields: int) -> dict[int, FieldValue]:
        with contextlib.suppress(DcgmError):
            return self._engine.read(entity, fields, live=True)
        return {}
