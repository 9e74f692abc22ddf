"""One connection to a DCGM engine, embedded or not."""

import contextlib
import ctypes
import os
import re
from collections.abc import Callable, Iterator, Sequence
from ctypes import byref, c_bool, c_double, c_int, c_int64, c_size_t, c_uint, c_ushort
from typing import Any, NamedTuple

from gpuwarden.driver.protocol import DCGM_LIBRARIES
from gpuwarden.driver.worker.dcgm import abi
from gpuwarden.driver.worker.errors import DriverGoneError
from gpuwarden.driver.worker.library import parse_version

_CONNECT_TIMEOUT_MS = 2000
_SAMPLES_BY_ITSELF, _EMPTY_GROUP, _SKIP_THE_CACHE = 1, 1, 1
# Before this release, an engine keeps the shortest history that any client asks for.
_KEEPS_LONGEST_HISTORY = (4, 1, 1)
# What dcgm-exporter asks for.
_SHARED_HISTORY_SECONDS = 600.0
# From this release on, an XID can be made harmless to the engine and still be reported.
_TAKES_FATAL_XIDS = (4, 1)
_IGNORE_KERNEL_LOG = ("__DCGM_XID_KMSG__", "-79,-119,-120")
_NO_FATAL_XIDS = ("__DCGM_FATAL_XIDS__", "-119,-120")
_REMEDIES = {
    abi.IN_USE: "another profiler has the GPU; if that is a host engine, give --dcgm-engine",
    abi.NO_MODULE: "DCGM's profiling module is not installed",
    abi.NO_PROFILING: "DCGM cannot profile this GPU",
    abi.NOT_SUPPORTED: "DCGM does not support this here",
    abi.LIMIT_REACHED: "DCGM has no room for another group",
    abi.GPU_LOST: "the GPU is lost",
    **dict.fromkeys(abi.NEEDS_ROOT, "DCGM needs root for this"),
}

# An entity's group and id.
Entity = tuple[int, int]


class DcgmError(Exception):
    """DCGM has refused one call, with this status."""

    def __init__(self, status: int) -> None:
        super().__init__(f"{_REMEDIES.get(status, 'DCGM failed')} (status {status})")
        self.status = status


class FieldValue(NamedTuple):
    """One field's latest value. `content` is None for a type that no catalogue field has."""

    status: int
    microseconds: int
    content: int | float | str | None


def load_library() -> Any:
    """Load the newest libdcgm that works. Raises DriverGoneError."""
    causes = []
    for name in DCGM_LIBRARIES:
        try:
            return ctypes.CDLL(name)
        except OSError as error:
            causes.append(str(error))
    # One that is there and broken says more than one that is missing.
    cause = min(causes, key=lambda each: each.startswith(DCGM_LIBRARIES) and "No such file" in each)
    raise DriverGoneError(f"DCGM's library cannot be loaded ({cause}); install DCGM 3 or 4")


class Engine:
    """Calls an engine. Raises DcgmError, or DriverGoneError once the connection is unusable."""

    def __init__(self, library: Any, address: str | None) -> None:
        self._library = library
        self._handle = c_size_t()
        self._is_shared = address is not None
        self._has_field: dict[int, bool] = {}
        status = library.dcgmInit() or self._connect(address)
        if status and address:
            raise DriverGoneError(
                f"no DCGM engine answers at {address} (status {status}); start nv-hostengine"
            )
        if status:
            raise DriverGoneError(f"{DcgmError(status)} at its start; see DCGM's log")
        info = abi.versioned(abi.VersionInfo)
        try:
            self._call("dcgmHostengineVersionInfo", byref(info))
        except DcgmError as error:
            raise DriverGoneError(f"{error}; see DCGM's log") from error
        self.version = _version_in(info)

    def explain_no_values(self) -> str:
        """Give the cause and the remedy when the engine cannot even read the driver's version."""
        if not self._is_shared:
            return "the embedded DCGM engine cannot read the driver; check it with nvidia-smi"
        return (
            "the DCGM engine has stopped reading the driver, as it does after any XID 119 or 120 "
            "in the kernel log, however old; if nvidia-smi works, restart nv-hostengine with "
            f"{'='.join(_IGNORE_KERNEL_LOG)} in its environment"
        )

    def explain_refusal(self, error: DcgmError) -> str:
        """Give the cause and the remedy when the engine refuses even the simplest request."""
        if error.status not in abi.UNKNOWN_REQUEST or not self._is_shared:
            return f"{error}; see DCGM's log"
        return (
            f"DCGM's library ({self._library_version()}) is newer than its engine "
            f"({self.version}), which refuses it; install the engine's release of the library"
        )

    def gpu_status(self, gpu_id: int) -> int:
        """Return the GPU's DcgmEntityStatus_t, or 0 if the engine does not report it."""
        status = c_int()
        with contextlib.suppress(DcgmError):
            self._call("dcgmGetGpuStatus", c_uint(gpu_id), byref(status))
        return status.value

    def gpu_ids(self) -> list[int]:
        ids, count = (c_uint * abi.MAX_GPUS)(), c_int()
        self._call("dcgmGetAllDevices", ids, byref(count))
        return list(ids[: count.value])

    def hierarchy(self) -> list[abi.Node]:
        found = abi.versioned(abi.Hierarchy)
        self._call("dcgmGetGpuInstanceHierarchy", byref(found))
        return list(found.nodes[: found.count])

    def entities(self, kind: int) -> list[int]:
        ids, count = (c_uint * abi.MAX_LISTED)(), c_int(abi.MAX_LISTED)
        self._call("dcgmGetEntityGroupEntities", c_int(kind), ids, byref(count), c_uint(0))
        return list(ids[: count.value])

    def switch_backend(self) -> str:
        """Name the library through which the engine reads switches. DCGM 3 does not tell."""
        if not hasattr(self._library, "dcgmNvswitchGetBackend"):
            return ""
        name = ctypes.create_string_buffer(64)
        self._call("dcgmNvswitchGetBackend", byref(c_bool()), name, c_uint(len(name)))
        return name.value.decode(errors="replace")

    def switch_link_states(self) -> dict[tuple[int, int], int]:
        """Return each port's dcgmNvLinkLinkState_t, by its switch and its number."""
        return self._link_states(lambda found: found.switches[: found.switch_count])

    def gpu_link_states(self) -> dict[tuple[int, int], int]:
        """Return each link's dcgmNvLinkLinkState_t, by its GPU and its number."""
        return self._link_states(lambda found: found.gpus[: found.gpu_count])

    def _link_states(self, rows_of: Callable[[Any], Any]) -> dict[tuple[int, int], int]:
        found = abi.link_status(4 if parse_version(self._library_version()) >= (4,) else 3)
        self._call("dcgmGetNvLinkLinkStatus", byref(found))
        rows = rows_of(found)
        return {(row[0], port): state for row in rows for port, state in enumerate(row[1:])}

    def has_field(self, field: int) -> bool:
        """Whether the engine knows this field. One unknown id would fail a whole field group."""
        if field not in self._has_field:
            try:
                self.destroy_field_group(self.new_field_group([field]))
                self._has_field[field] = True
            except DcgmError as error:
                if error.status not in (abi.BAD_ARGUMENT, abi.UNKNOWN_FIELD):
                    raise
                self._has_field[field] = False
        return self._has_field[field]

    def profiled_fields(self, gpu_id: int) -> frozenset[int]:
        found = abi.versioned(abi.MetricGroups, gpu=gpu_id)
        self._call("dcgmProfGetSupportedMetricGroups", byref(found))
        groups = found.groups[: found.count]
        return frozenset(field for group in groups for field in group.fields[: group.count])

    def read(
        self, entity: Entity, fields: Sequence[int], *, live: bool = False
    ) -> dict[int, FieldValue]:
        """Read one entity, so that its failure spoils no other. `live` bypasses the cache."""
        answers: dict[int, FieldValue] = {}
        for some in chunks(fields, abi.MAX_FIELDS):
            values = (abi.Value * len(some))()
            self._call(
                "dcgmEntitiesGetLatestValues",
                *((abi.Pair * 1)(abi.Pair(*entity)), c_uint(1)),
                *((c_ushort * len(some))(*some), c_uint(len(some))),
                *(c_uint(_SKIP_THE_CACHE if live else 0), values),
            )
            answers |= {e.field: FieldValue(e.status, e.microseconds, _content(e)) for e in values}
        return answers

    def new_group(self, entities: Sequence[Entity]) -> int:
        group = c_size_t()
        self._call("dcgmGroupCreate", c_int(_EMPTY_GROUP), _new_name(), byref(group))
        try:
            for kind, number in entities:
                self._call("dcgmGroupAddEntity", group, c_int(kind), c_uint(number))
        except DcgmError:
            self.destroy_group(group.value)
            raise
        return group.value

    def new_field_group(self, fields: Sequence[int]) -> int:
        group, ids = c_size_t(), (c_ushort * len(fields))(*fields)
        self._call("dcgmFieldGroupCreate", c_int(len(fields)), ids, _new_name(), byref(group))
        return group.value

    def watch(self, group: int, fields: int, period: float) -> None:
        history = 4 * period
        if self._is_shared and parse_version(self.version) < _KEEPS_LONGEST_HISTORY:
            history = max(history, _SHARED_HISTORY_SECONDS)
        pace = c_int64(round(period * 1e6)), c_double(history), c_int(0)
        self._call("dcgmWatchFields", c_size_t(group), c_size_t(fields), *pace)

    def unwatch(self, group: int, fields: int) -> None:
        """End a watch. The status is ignored: DCGM reports a false error for host-wide fields."""
        self._library.dcgmUnwatchFields(self._handle, c_size_t(group), c_size_t(fields))

    def destroy_group(self, group: int) -> None:
        self._library.dcgmGroupDestroy(self._handle, c_size_t(group))

    def destroy_field_group(self, fields: int) -> None:
        self._library.dcgmFieldGroupDestroy(self._handle, c_size_t(fields))

    def _connect(self, address: str | None) -> int:
        if address is None:
            # Or an XID 119 from any time since boot makes it stop reading every GPU.
            is_new = parse_version(self._library_version()) >= _TAKES_FATAL_XIDS
            os.environ.setdefault(*(_NO_FATAL_XIDS if is_new else _IGNORE_KERNEL_LOG))
            return int(self._library.dcgmStartEmbedded(_SAMPLES_BY_ITSELF, byref(self._handle)))
        if address.startswith("vsock://"):
            if not hasattr(self._library, "dcgmConnect_v3"):
                raise DriverGoneError(
                    f"DCGM's library ({self._library_version()}) cannot reach a vsock:// engine; "
                    "install 4.5 or later"
                )
            options = abi.versioned(abi.UriConnectParams, timeout_ms=_CONNECT_TIMEOUT_MS)
            uri = os.fsencode(address)
            return int(self._library.dcgmConnect_v3(uri, byref(options), byref(self._handle)))
        params = abi.versioned(abi.ConnectParams, timeout_ms=_CONNECT_TIMEOUT_MS)
        params.is_unix_socket = address.startswith("/")
        arguments = os.fsencode(address), byref(params), byref(self._handle)
        return int(self._library.dcgmConnect_v2(*arguments))

    def _library_version(self) -> str:
        info = abi.versioned(abi.VersionInfo)
        self._library.dcgmVersionInfo(byref(info))
        return _version_in(info)

    def _call(self, function: str, *arguments: Any) -> None:
        status = getattr(self._library, function)(self._handle, *arguments)
        if status == abi.NO_CONNECTION:
            raise DriverGoneError("the DCGM engine has gone; start nv-hostengine again")
        if status:
            raise DcgmError(status)


def _version_in(info: abi.VersionInfo) -> str:
    found = re.search(rb"(?:^|;)version:([\w.-]+)", info.text)
    return found[1].decode() if found else ""


def _new_name() -> bytes:
    """Make a name that is unique among all of the engine's clients."""
    return f"gpuwarden-{os.urandom(6).hex()}".encode()


def chunks(items: Sequence[Any], size: int) -> Iterator[tuple[Any, ...]]:
    return (tuple(items[start : start + size]) for start in range(0, len(items), size))


def _content(value: abi.Value) -> int | float | str | None:
    kind, content = chr(value.type), value.content
    if kind == "s":
        return str(content.text.decode(errors="replace"))
    return {"i": content.integer, "d": content.real}.get(kind)
