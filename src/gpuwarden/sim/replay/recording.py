"""Reads a recording of `make hardware` or a bundle of `doctor`, and installs it in a folder."""

from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from gpuwarden.sim import DCGM_LIBRARY_FILE, MACHINE_FILE, REPLAY_FILE, SimError

MAX_BYTES = 64 * 2**20
_REMEDY = "give a file from 'make hardware' or 'gpuwarden doctor --bundle'"
HANDLE_BY_INDEX = "nvmlDeviceGetHandleByIndex_v2"
_COUNT = "nvmlDeviceGetCount_v2"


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


class Recording(Struct, frozen=True, kw_only=True):
    version: int = 1
    # What was recorded, in the words of whoever did it.
    origin: str = ""
    software: dict[str, Any] = {}
    # The name and type of each field that the pages were configured with.
    counters: list[tuple[str, str]] = []
    phases: list[Phase]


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


class _Gpu(Struct):
    index: int


class _Status(Struct):
    gpus: list[_Gpu] = []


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
    phases = {phase.name: phase for phase in read_recording(path).phases}
    if phase_name is not None and phase_name not in phases:
        raise SimError(f"{path} has no phase {phase_name!r}; choose from {', '.join(phases)}")
    phase = phases[phase_name or list(phases)[-1]]
    draft = folder / f"{REPLAY_FILE}.new"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(msgspec.json.encode(Recording(phases=[Phase(phase.name, phase.calls)])))
        draft.replace(folder / REPLAY_FILE)
        for name in (MACHINE_FILE, DCGM_LIBRARY_FILE):
            (folder / name).unlink(missing_ok=True)
    except OSError as error:
        raise SimError(
            f"cannot write in {folder}: {error.strerror}; choose another folder"
        ) from error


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
    )
