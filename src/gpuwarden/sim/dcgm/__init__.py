"""Stands in for libdcgm.so.4. It knows the structs by their offsets alone."""

import struct
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gpuwarden.sim import DCGM_LIBRARY_FILE, links
from gpuwarden.sim.dcgm import fields, switches
from gpuwarden.sim.dcgm.engine import Engine, Status, StatusError, require
from gpuwarden.sim.dcgm.fields import release_of
from gpuwarden.sim.nvml.abi import number
from gpuwarden.sim.state import Dcgm, Store

_VALUE_SIZE, _NODE_SIZE, _METRIC_GROUP_SIZE = 4128, 164, 136
_NONE = 0xFFFFFFFF
_FIRST_RELEASES = {"dcgmConnect_v3": (4, 5), "dcgmNvswitchGetBackend": (4,)}


def _bytes(argument: Any) -> memoryview:
    return memoryview(getattr(argument, "_obj", argument)).cast("B")


def _versioned(argument: Any, size: int, word: int) -> memoryview:
    view = _bytes(argument)
    require(len(view) == size and struct.unpack_from("I", view)[0] == word, Status.WRONG_VERSION)
    return view


def _put_handle(argument: Any, handle: int) -> None:
    require(len(_bytes(argument)) == 8, Status.BAD_ARGUMENT)
    struct.pack_into("Q", _bytes(argument), 0, handle)


def _read_request_revision(version: str) -> int:
    release = release_of(version)
    return 2 + (release >= (4,)) + (release >= (4, 6))


def _put_version(out: Any, version: str) -> None:
    text = f"arch:x86_64;version:{version};buildtype:Release"
    struct.pack_into("512s", _versioned(out, 516, 0x02000204), 4, text.encode())


class Library:
    """The simulated libdcgm. Each attribute takes ctypes arguments and returns a status."""

    def __init__(self, folder: Path, clock: Callable[[], float] = time.time) -> None:
        self._folder, self._clock = folder, clock
        self._is_initialised = False
        self._store = Store(folder)
        path = folder / DCGM_LIBRARY_FILE
        self._own_version = path.read_text().strip() if path.exists() else ""
        self.engines: dict[int, Engine] = {}

    def __getattr__(self, name: str) -> Callable[..., int]:
        function = object.__getattribute__(self, f"_{name}")
        if name in _FIRST_RELEASES and release_of(self._version()) < _FIRST_RELEASES[name]:
            raise AttributeError(name)

        def call(*args: Any) -> int:
            try:
                require(self._is_initialised or name == "dcgmInit", Status.UNINITIALISED)
                function(*args)
            except StatusError as error:
                return error.status.value
            return 0

        return call

    def _engine(self, handle: Any) -> Engine:
        require(number(handle) in self.engines, Status.NO_CONNECTION)
        return self.engines[number(handle)].contact()

    def _dcgmInit(self) -> None:
        self._is_initialised = True

    def _dcgmStartEmbedded(self, mode: Any, out: Any) -> None:
        require(number(mode) == 1, Status.BAD_ARGUMENT)
        self._open(out, is_embedded=True)

    def _dcgmConnect_v2(self, address: bytes, params: Any, out: Any) -> None:
        (is_socket,) = struct.unpack_from("I", _versioned(params, 16, 0x02000010), 12)
        require(b"://" not in address, Status.NO_CONNECTION)
        require(bool(is_socket) == address.startswith(b"/"), Status.NO_CONNECTION)
        self._open(out, is_embedded=False)

    def _dcgmConnect_v3(self, uri: bytes, params: Any, out: Any) -> None:
        _versioned(params, 12, 0x0100000C)
        require(uri.startswith((b"tcp://", b"unix://", b"vsock://")), Status.BAD_ARGUMENT)
        self._open(out, is_embedded=False)

    def _open(self, out: Any, *, is_embedded: bool) -> None:
        handle = 2**40 + len(self.engines)  # wider than an int, as a pointer is
        self.engines[handle] = Engine(self._folder, self._clock, is_embedded=is_embedded)
        _put_handle(out, handle)

    def _dcgmHostengineVersionInfo(self, handle: Any, out: Any) -> None:
        _put_version(out, self._engine(handle).dcgm.version)

    def _dcgmVersionInfo(self, out: Any) -> None:
        _put_version(out, self._version())

    def _version(self) -> str:
        """Return the version in the library's file, or else the engine's."""
        state = self._store.current()
        return self._own_version or ((state and state.dcgm) or Dcgm()).version

    def _dcgmGetGpuStatus(self, handle: Any, entity_id: Any, out: Any) -> None:
        status = self._engine(handle).status_of((1, number(entity_id)))
        struct.pack_into("i", _bytes(out), 0, status)

    def _dcgmGetAllDevices(self, handle: Any, ids: Any, count: Any) -> None:
        indexes = [gpu.index for gpu in self._engine(handle).state.gpus[:32]]
        struct.pack_into(f"{len(indexes)}I", _bytes(ids), 0, *indexes)
        struct.pack_into("i", _bytes(count), 0, len(indexes))

    def _dcgmGetEntityGroupEntities(
        self, handle: Any, kind: Any, ids: Any, count: Any, flags: Any
    ) -> None:
        found = self._engine(handle).entities(number(kind))
        require(len(found) <= struct.unpack_from("i", _bytes(count))[0], Status.BUFFER_TOO_SMALL)
        struct.pack_into(f"{len(found)}I", _bytes(ids), 0, *found)
        struct.pack_into("i", _bytes(count), 0, len(found))

    def _dcgmNvswitchGetBackend(self, handle: Any, active: Any, name: Any, size: Any) -> None:
        state = self._engine(handle).state
        require(switches.ports_of(state), Status.NO_MODULE)
        struct.pack_into("?", _bytes(active), 0, True)
        struct.pack_into(f"{number(size)}s", _bytes(name), 0, switches.backend_of(state).encode())

    def _dcgmGetNvLinkLinkStatus(self, handle: Any, out: Any) -> None:
        """Fill in a row for each GPU and for each switch."""
        is_new, state = release_of(self._version()) >= (4,), self._engine(handle).state
        size, word, ports = (14780, 0x040039BC, 256) if is_new else (5564, 0x030015BC, 64)
        view, found = _versioned(out, size, word), switches.ports_of(state)
        struct.pack_into("I", view, 4, len(state.gpus))
        for gpu in state.gpus:
            up, count = links.active(state, gpu), gpu.model.nvlinks
            states = [3] * up + [2] * (count - up) + [0] * (18 - count)
            struct.pack_into("19I", view, 8 + gpu.index * 76, gpu.index, *states)
        struct.pack_into("I", view, 2440, len(found))
        for row, (switch, wired) in enumerate(found.items()):
            states = [
                switches.link_state(state, switch, n) if n in wired else 1 for n in range(ports)
            ]
            struct.pack_into(f"{1 + ports}I", view, 2444 + row * 4 * (1 + ports), switch, *states)

    def _dcgmGetGpuInstanceHierarchy(self, handle: Any, out: Any) -> None:
        view, nodes = _versioned(out, 73480, 0x02011F08), []
        for entity_id in (engine := self._engine(handle)).layout:
            gpu, instance = engine.find((4, entity_id))
            assert instance
            profile = gpu.profile_of(instance)
            about = gpu.uuid.encode(), gpu.index, instance.gi
            nodes.append(
                (4, entity_id, 1, gpu.index, *about, _NONE, profile.id, profile.compute_slices)
            )
            for member, (_, size) in enumerate(instance.parts):
                nodes.append((5, entity_id * 8 + member, 4, entity_id, *about, member, 0, size))
        struct.pack_into("I", view, 4, len(nodes))
        for position, node in enumerate(nodes):
            struct.pack_into("4I128s5I", view, 8 + position * _NODE_SIZE, *node)

    def _dcgmProfGetSupportedMetricGroups(self, handle: Any, out: Any) -> None:
        view = _versioned(out, 1376, 0x03000560)
        engine = self._engine(handle)
        gpu, _ = engine.find((1, struct.unpack_from("I", view, 8)[0]))
        require(fields.can_profile(gpu), Status.NO_PROFILING)
        groups = fields.metric_groups(gpu, engine.release)
        struct.pack_into("I", view, 12, len(groups))
        for major, ids in enumerate(groups):
            offset = 16 + major * _METRIC_GROUP_SIZE
            struct.pack_into(f"HHI{len(ids)}H", view, offset, major, 0, len(ids), *ids)

    def _dcgmGroupCreate(self, handle: Any, kind: Any, name: bytes, out: Any) -> None:
        require(number(kind) == 1, Status.BAD_ARGUMENT)
        _put_handle(out, self._engine(handle).new_group())

    def _dcgmGroupAddEntity(self, handle: Any, group: Any, kind: Any, entity_id: Any) -> None:
        self._engine(handle).add(number(group), (number(kind), number(entity_id)))

    def _dcgmFieldGroupCreate(
        self, handle: Any, count: Any, ids: Any, name: bytes, out: Any
    ) -> None:
        numbers = struct.unpack_from(f"{number(count)}H", _bytes(ids))
        _put_handle(out, self._engine(handle).new_field_group(numbers, name))

    def _dcgmWatchFields(self, handle: Any, group: Any, ids: Any, period: Any, *keep: Any) -> None:
        require(len(_bytes(period)) == 8 and isinstance(keep[0].value, float), Status.BAD_ARGUMENT)
        seconds = number(period) / 1e6
        self._engine(handle).watch(number(group), number(ids), seconds, keep[0].value)

    def _dcgmUnwatchFields(self, handle: Any, group: Any, ids: Any) -> None:
        self._engine(handle).unwatch(number(group), number(ids))

    def _dcgmGroupDestroy(self, handle: Any, group: Any) -> None:
        removed = self._engine(handle).groups.pop(number(group), None)
        require(removed is not None, Status.BAD_ARGUMENT)

    def _dcgmFieldGroupDestroy(self, handle: Any, ids: Any) -> None:
        require(self._engine(handle).field_groups.pop(number(ids), None), Status.BAD_ARGUMENT)

    def _dcgmEntitiesGetLatestValues(
        self, handle: Any, pairs: Any, n: Any, ids: Any, m: Any, flags: Any, out: Any
    ) -> None:
        engine, view = self._engine(handle), _bytes(out)
        entities = list(struct.iter_unpack("2I", _bytes(pairs)))[: number(n)]
        numbers = struct.unpack_from(f"{number(m)}H", _bytes(ids))
        require(len(view) >= len(entities) * len(numbers) * _VALUE_SIZE, Status.BAD_ARGUMENT)
        require(entities and numbers, Status.BAD_ARGUMENT)
        ours, theirs = map(_read_request_revision, (self._version(), engine.dcgm.version))
        require(ours <= theirs, Status.NO_FUNCTION)
        engine.check_fields(numbers, Status.GENERIC_ERROR)
        engine.sample_switches()
        for position, (entity, field) in enumerate((e, f) for e in entities for f in numbers):
            status, at, value = engine.latest(entity, field, is_live=bool(number(flags)))
            kind, form = {int: ("i", "q"), float: ("d", "d"), str: ("s", "256s")}[type(value)]
            head = 0x02001020, *entity, field, ord(kind), status, round(at * 1e6)
            content = value.encode() if isinstance(value, str) else value
            struct.pack_into(f"3I2Hi4xq{form}", view, position * _VALUE_SIZE, *head, content)
