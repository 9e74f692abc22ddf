"""The requests and replies of the control socket. Each travels as one line of JSON.

Any number of `Progress` lines come before the reply. A client that stops writing cancels.
"""

from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from msgspec import Struct, field

from gpuwarden.model.diagnosis import Finding
from gpuwarden.model.health import Issue
from gpuwarden.model.processes import ProcessList
from gpuwarden.model.repairs import MIG_LAYOUT, RESET
from gpuwarden.model.setups import Instance
from gpuwarden.model.status import NodeStatus

if TYPE_CHECKING:
    import asyncio

SOCKET_NAME = "control.sock"
# Every user may connect to this one, which takes only ShowStatus.
PUBLIC_SOCKET_NAME = "status.sock"


class Caller(Protocol):
    """Whoever has sent a command, and gets its progress."""

    # Setting it cancels the command.
    has_left: "asyncio.Event"

    def say(self, text: str) -> None: ...


class ClearHealth(Struct, frozen=True, tag="clear_health"):
    """`gpuwarden health clear`. In every request, a GPU is an index, a UUID or a PCI bus id."""

    gpus: tuple[str, ...]


class GpuRequest(Struct, frozen=True):
    """What the requests for a repair of whole, idle GPUs have in common."""

    gpus: tuple[str, ...]
    dry_run: bool = False
    evict: bool = False
    # How many seconds to wait until the GPUs are idle. None is the agent's --reset-wait.
    wait: float | None = None


class ResetRequest(GpuRequest, frozen=True, tag="reset"):
    """`gpuwarden reset`."""

    procedure: ClassVar[str] = RESET


class RunProcedure(GpuRequest, frozen=True, kw_only=True, tag="run_procedure"):
    """Runs a procedure by its name, such as one that an integration has added."""

    procedure: str
    arguments: dict[str, str] = {}


class CancelRepair(Struct, frozen=True, tag="cancel_repair"):
    """`gpuwarden reset --cancel`. Without GPUs it means all, and the automatic reboot."""

    gpus: tuple[str, ...] = ()


class SliceRequest(Struct, frozen=True):
    """Slices of one profile. A `count` of None means as many as fit."""

    profile: str
    count: int | None = 1
    start: int | None = None


class LayoutRequest(Struct, frozen=True):
    """The layout that some GPUs should have."""

    # Indexes. None is every GPU.
    gpus: tuple[str, ...] | None
    # None leaves the MIG mode as it is.
    mig: bool | None
    slices: tuple[SliceRequest, ...] = field(default=(), name="terms")
    # Limits it to these PCI device ids, each with a subsystem id or 0.
    models: tuple[tuple[int, int], ...] = ()


class ApplyLayouts(Struct, frozen=True, tag="apply_layouts"):
    """`gpuwarden mig apply` and `mig clear`. Each GPU gets the last layout that matches it."""

    layouts: tuple[LayoutRequest, ...] = field(name="wishes")
    # If any are named, only these are touched.
    gpus: tuple[str, ...] = field(default=(), name="only")
    dry_run: bool = False

    procedure: ClassVar[str] = MIG_LAYOUT
    evict: ClassVar[bool] = False
    wait: ClassVar[float] = 0.0


class ShowLayouts(Struct, frozen=True, tag="show_layouts"):
    gpus: tuple[str, ...]


class ShowStatus(Struct, frozen=True, tag="show_status"):
    """`gpuwarden status` and `gpuwarden top`."""

    with_history: bool = False
    with_processes: bool = False


class Diagnose(Struct, frozen=True, tag="diagnose"):
    """`gpuwarden doctor`."""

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
    # Why the change could not be saved, so that a restart would bring the issues back.
    unsaved: str


class Finished(Struct, frozen=True, tag="finished"):
    """The reply to a repair, whether or not it succeeded."""

    succeeded: bool
    message: str


class ShownSlice(Struct, frozen=True):
    instance: Instance
    owners: tuple[str, ...]
    # Says how many of its SMs it can use, if not all.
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
    # None unless it was asked for, and from an agent of an earlier release.
    process_list: ProcessList | None = None


class Diagnosed(Struct, frozen=True, tag="diagnosed"):
    findings: tuple[Finding, ...]
    bundle: dict[str, Any] | None = None


class Refusal(Struct, frozen=True, tag="refusal"):
    """The reply to a request that is invalid, or that the agent cannot begin."""

    message: str


Query = ShowStatus | Diagnose
RepairRequest = ResetRequest | ApplyLayouts | RunProcedure
Command = ClearHealth | CancelRepair | ShowLayouts | RepairRequest
Request = Query | Command
Reply = Cleared | Finished | Layouts | ShownStatus | Diagnosed | Refusal
