"""What commands ask of the agent, and its answers. Each travels as one line of JSON.

Any number of `Progress` lines come before the reply. A client that stops writing cancels.
"""

from typing import Any

from msgspec import Struct

from gpuwarden.model.diagnosis import Finding
from gpuwarden.model.health import Issue
from gpuwarden.model.setups import Instance
from gpuwarden.model.status import NodeStatus

SOCKET_NAME = "control.sock"
# For every user, and for ShowStatus alone.
PUBLIC_SOCKET_NAME = "status.sock"


class ClearHealth(Struct, frozen=True, tag="clear_health"):
    gpus: tuple[str, ...]


class Reset(Struct, frozen=True, tag="reset"):
    gpus: tuple[str, ...]
    dry_run: bool = False
    evict: bool = False
    # In seconds. None is the agent's own limit.
    wait: float | None = None


class SliceRequest(Struct, frozen=True):
    """A `count` of None means as many as fit."""

    profile: str
    count: int | None = 1
    start: int | None = None


class LayoutRequest(Struct, frozen=True):
    """None is every GPU, or the MIG mode as it is. A later wish beats an earlier one."""

    gpus: tuple[str, ...] | None
    mig: bool | None
    terms: tuple[SliceRequest, ...] = ()
    # PCI device ids, each with a subsystem id or 0.
    models: tuple[tuple[int, int], ...] = ()


class ApplyLayouts(Struct, frozen=True, tag="apply_layouts"):
    wishes: tuple[LayoutRequest, ...]
    # Where any are named, only these are touched.
    only: tuple[str, ...] = ()
    dry_run: bool = False


class ShowLayouts(Struct, frozen=True, tag="show_layouts"):
    gpus: tuple[str, ...]


class ShowStatus(Struct, frozen=True, tag="show_status"):
    pass


class Diagnose(Struct, frozen=True, tag="diagnose"):
    with_bundle: bool = False


class Progress(Struct, frozen=True, tag="progress"):
    text: str


class ClearedGpu(Struct, frozen=True):
    title: str
    cleared: tuple[Issue, ...]
    remaining: tuple[Issue, ...]
    was_fenced: bool = False


class Cleared(Struct, frozen=True, tag="cleared"):
    gpus: tuple[ClearedGpu, ...]
    # Why a restart of the agent would bring the verdicts back.
    unsaved: str


class Finished(Struct, frozen=True, tag="finished"):
    succeeded: bool
    message: str


class ShownSlice(Struct, frozen=True):
    instance: Instance
    owners: tuple[str, ...]
    # What it can use, if that is not all of its SMs.
    shortfall: str = ""


class ShownGpu(Struct, frozen=True):
    title: str
    state: str
    slots: int
    slices: tuple[ShownSlice, ...]
    owners: tuple[str, ...]


class Layouts(Struct, frozen=True, tag="layouts"):
    gpus: tuple[ShownGpu, ...]


class ShownStatus(Struct, frozen=True, tag="status"):
    status: NodeStatus


class Diagnosed(Struct, frozen=True, tag="diagnosed"):
    findings: tuple[Finding, ...]
    bundle: dict[str, Any] | None = None


class Refusal(Struct, frozen=True, tag="refusal"):
    message: str


Query = ShowStatus | Diagnose
Command = ClearHealth | Reset | ApplyLayouts | ShowLayouts
Request = Query | Command
Reply = Cleared | Finished | Layouts | ShownStatus | Diagnosed | Refusal
