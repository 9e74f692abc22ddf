"""Reads a recording, and looks up the last result of a call, whatever the order of the calls."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from gpuwarden.sim import DCGM_LIBRARY_FILE, MACHINE_FILE, REPLAY_FILE, SimError, host

MAX_BYTES = 64 * 2**20
_REMEDY = "give a file from 'make hardware' or 'gpuwarden doctor --bundle'"
HANDLE_BY_INDEX = "nvmlDeviceGetHandleByIndex_v2"
_COUNT = "nvmlDeviceGetCount_v2"
FIELD_VALUES = "nvmlDeviceGetFieldValues"
METRICS = "nvmlGpmMetricsGet"
SAMPLERS = ("nvmlGpmSampleGet", "nvmlGpmMigSampleGet")
_HANDLE_GETTERS = (
    HANDLE_BY_INDEX,
    "nvmlDeviceGetMigDeviceHandleByIndex",
    "nvmlDeviceGetGpuInstanceById",
)
# NVLink throughput. These counters are used only as rates, so they grow at their last rate.
_THROUGHPUT_IDS = range(138, 142)
# A GPU's handle, and with it the id of a GPU instance for a slice.
Device = tuple[Any, ...]


class Call(Struct, frozen=True, omit_defaults=True):
    """One NVML call, with the arguments as it left them. Without a `code` it never returned."""

    function: str
    arguments: list[Any]
    code: int | None
    # Unix time. A bundle has none.
    at: float | None = None


class Phase(Struct, frozen=True):
    """A state of the node: the calls that led to one metrics page, and that page."""

    name: str
    calls: list[Call]
    metrics: list[str] = []
    # False when another worker's calls made the page, so that moving values differ from it.
    exact: bool = True
    # What nvidia-smi said before and after the page.
    nvidia_smi: list[dict[str, Any]] = []


class RecordedGpu(Struct, frozen=True):
    index: int
    uuid: str | None = None
    pci_bus_id: str | None = None
    model: str | None = None
    minor: int | None = None


class Recording(Struct, frozen=True, kw_only=True):
    version: int = 1
    # What was recorded, in the words of whoever did it.
    origin: str = ""
    software: dict[str, Any] = {}
    # The name and type of each field that the pages were configured with.
    counters: list[tuple[str, str]] = []
    phases: list[Phase]
    # Of a bundle. The agent had the name of a lost GPU from the kernel driver, not from NVML.
    gpus: list[RecordedGpu] | msgspec.UnsetType = msgspec.UNSET


class _Header(Struct):
    version: int
    nvml: dict[str, msgspec.Raw] | None = None


class _Trace(Struct):
    calls: dict[str, list[Call]] = {}
    problem: str = ""


class _Counter(Struct):
    name: str
    kind: str


class _Settings(Struct):
    counters: list[_Counter] = []


class _Status(Struct):
    gpus: list[RecordedGpu] = []


class _Bundle(Struct):
    nvml: _Trace
    software: dict[str, Any] = {}
    settings: _Settings = msgspec.field(default_factory=_Settings)
    status: _Status = msgspec.field(default_factory=_Status)
    metrics: list[str] = []


def read_recording(path: Path) -> Recording:
    """Read a recording, or a bundle as a recording with one phase. Raises SimError."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise SimError(f"cannot read {path}: {error.strerror}; {_REMEDY}") from error
    if len(content) > MAX_BYTES:
        raise SimError(f"{path} is larger than {MAX_BYTES >> 20} MiB; {_REMEDY}")
    try:
        header = msgspec.json.decode(content, type=_Header)
        if header.version != 1:
            raise SimError(f"{path} has format version {header.version}; use a newer gpuwarden")
        if header.nvml is None:
            recording = msgspec.json.decode(content, type=Recording)
        else:
            recording = _from_bundle(msgspec.json.decode(content, type=_Bundle), path)
    except (ValueError, RecursionError) as error:
        raise SimError(f"{path} is not a recording ({str(error)[:200]}); {_REMEDY}") from error
    if not recording.phases or not all(phase.calls for phase in recording.phases):
        raise SimError(f"{path} has no NVML calls; {_REMEDY}")
    return recording


def install(path: Path, phase_name: str | None, folder: Path) -> None:
    """Make `folder` replay one phase, by default the last. Raises SimError."""
    recording = read_recording(path)
    phases = {phase.name: phase for phase in recording.phases}
    if phase_name is not None and phase_name not in phases:
        raise SimError(f"{path} has no phase {phase_name!r}; choose from {', '.join(phases)}")
    phase = phases[phase_name or list(phases)[-1]]
    draft = folder / f"{REPLAY_FILE}.new"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(msgspec.json.encode(Recording(phases=[Phase(phase.name, phase.calls)])))
        draft.replace(folder / REPLAY_FILE)
        host.clear(folder)
        for gpu in recording.gpus or ():
            _list_in_driver(folder, gpu)
        for name in (MACHINE_FILE, DCGM_LIBRARY_FILE):
            (folder / name).unlink(missing_ok=True)
    except OSError as error:
        raise SimError(
            f"cannot write in {folder}: {error.strerror}; choose another folder"
        ) from error


def _list_in_driver(folder: Path, gpu: RecordedGpu) -> None:
    address = re.fullmatch(
        r"0{4}([0-9A-F]{4}:[0-9A-F]{2}:[0-9A-F]{2}\.[0-7])", gpu.pci_bus_id or ""
    )
    if address and gpu.uuid:
        (entry := folder / "proc/driver/nvidia/gpus" / address[1].lower()).mkdir(
            parents=True, exist_ok=True
        )
        facts = {"Model": gpu.model, "GPU UUID": gpu.uuid, "Device Minor": gpu.minor}
        lines = (f"{name}: \t {value}\n" for name, value in facts.items() if value is not None)
        (entry / "information").write_text("".join(lines), errors="replace")


def _from_bundle(bundle: _Bundle, path: Path) -> Recording:
    trace = bundle.nvml
    if not trace.calls:
        reason = trace.problem[:200] or "no GPU answered"
        raise SimError(f"{path} has no NVML calls ({reason}); make a bundle while NVML answers")
    calls = [call for call in trace.calls.get("other", []) if call.code is not None]
    indexes = [int(name.removeprefix("GPU ")) for name in trace.calls if name != "other"]
    if not any(call.function == _COUNT for call in calls):  # 0.1.0 did not record it
        known = [*indexes, *(gpu.index for gpu in bundle.status.gpus)]
        calls.append(Call(_COUNT, [max(known, default=-1) + 1], 0))
    for index in indexes:
        own = trace.calls[f"GPU {index}"]
        if own and own[-1].code is None:
            # A call that hung has no arguments. They began with this GPU's index or handle.
            handles = [
                e.arguments[-1:] for e in own if e.function == HANDLE_BY_INDEX and e.code == 0
            ]
            is_lookup = own[-1].function == HANDLE_BY_INDEX
            first = [index] if is_lookup or not handles else handles[-1]
            own[-1] = Call(own[-1].function, first, None)
        calls += own
    return Recording(
        origin="a bundle of gpuwarden doctor",
        software=bundle.software,
        counters=[(each.name, each.kind) for each in bundle.settings.counters],
        phases=[Phase("bundle", calls, bundle.metrics, exact=False)],
        gpus=bundle.status.gpus,
    )


class RecordedCalls:
    """An index of recorded calls.

    A malformed call raises ValueError, TypeError, LookupError or AttributeError.
    """

    def __init__(self, calls: Iterable[Call]) -> None:
        self.by_function: dict[str, list[Call]] = defaultdict(list)
        # By handle, field id and scope.
        self.field_values: dict[tuple[str, int, int], dict[str, Any]] = {}
        self.rates: dict[tuple[str, int, int], float] = {}
        # By device and metric id.
        self.metrics: dict[tuple[Device, int], dict[str, Any]] = {}
        self.metrics_codes: dict[Device, int] = {}
        self._times: dict[tuple[str, int, int], float] = {}
        unified = list(_with_stable_handles(calls))
        samples = [each for each in unified if each.function in SAMPLERS and each.code == 0]
        # A shortened recording may have only a later use of the buffer.
        sampled = {each.arguments[-1]: tuple(each.arguments[:-1]) for each in reversed(samples)}
        for call in unified:
            self.by_function[call.function].append(call)
            if call.code is None or not call.arguments:
                continue
            if call.function in SAMPLERS and call.code == 0:
                sampled[call.arguments[-1]] = tuple(call.arguments[:-1])
            elif call.function == FIELD_VALUES and call.code == 0:
                self._add_field_values(call)
            elif call.function == METRICS:
                with contextlib.suppress(KeyError):
                    request = call.arguments[0]
                    self._add_metrics(sampled[request["sample2"]], request, call.code)

    def matching(self, function: str, inputs: dict[int, object]) -> list[Call]:
        """The calls with these values at these positions, the latest first."""
        return [
            call
            for call in reversed(self.by_function.get(function, ()))
            # One that hung may lack all its arguments but the first.
            if (call.arguments or call.code is None or not inputs)
            and all(inputs.get(position, e) == e for position, e in enumerate(call.arguments))
        ]

    def _add_field_values(self, call: Call) -> None:
        handle, count, items = call.arguments
        for item in items[:count]:
            key = (handle, item["fieldId"], item["scopeId"])
            at = call.at or item["timestamp"] / 1e6
            before = self.field_values.get(key)
            if before and item["fieldId"] in _THROUGHPUT_IDS and at > self._times[key]:
                growth = item["value"]["ullVal"] - before["value"]["ullVal"]
                both_worked = item["nvmlReturn"] == before["nvmlReturn"] == 0
                self.rates[key] = max(0, growth) / (at - self._times[key]) if both_worked else 0
            self.field_values[key], self._times[key] = item, at

    def _add_metrics(self, device: Device, request: dict[str, Any], code: int) -> None:
        self.metrics_codes[device] = code
        if code == 0:
            for item in request["metrics"][: request["numMetrics"]]:
                self.metrics[device, item["metricId"]] = item


def _with_stable_handles(calls: Iterable[Call]) -> Iterable[Call]:
    """Give each device one handle, since NVML does not promise the same address twice."""
    first: dict[tuple[Any, ...], str] = {}
    aliases: dict[str, str] = {}

    def unify(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: unify(each) for name, each in value.items()}
        if isinstance(value, list):
            return [unify(each) for each in value]
        return aliases.get(value, value) if isinstance(value, str) else value

    for call in calls:
        if call.function in _HANDLE_GETTERS and call.code == 0:
            *inputs, handle = call.arguments
            aliases[handle] = first.setdefault((call.function, *unify(inputs)), handle)
        yield Call(call.function, unify(call.arguments), call.code, call.at)
