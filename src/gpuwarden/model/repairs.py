"""The stages and results of repairs, and the format of the journal, repair.json."""

from collections import Counter
from enum import StrEnum

from msgspec import Raw, Struct, field
from msgspec.structs import replace

from gpuwarden.model.devices import Gpu
from gpuwarden.model.diagnosis import WAIT_FOR_REPAIR
from gpuwarden.model.fencing import FenceState
from gpuwarden.model.health import Action, Issue
from gpuwarden.model.setups import Setup

# The names of the built-in procedures.
RESET, MIG_LAYOUT = "reset", "mig_layout"
# The cause in the reply to a cancelled request, and how the reply to a blocked one begins. A
# request's phase is read from them.
WAS_CANCELLED, NOTHING_CHANGED = "it was cancelled", "nothing was changed"


class Stage(StrEnum):
    """How far a repair has got. It is `step` in the journal and in the metrics."""

    FENCE = "fence"
    WAIT = "wait"
    # The further stages of a reset, in order.
    RELEASE = "release"
    RESET = "reset"
    RESTORE = "restore"
    # The only stage of a layout change.
    PARTITION = "partition"
    # For a procedure that has no stages of its own.
    RUN = "run"

    @property
    def can_be_cancelled(self) -> bool:
        return self in (Stage.FENCE, Stage.WAIT, Stage.RELEASE)


class Result(StrEnum):
    """How a repair ended."""

    SUCCESS = "success"
    # The agent refused it before it changed a GPU.
    BLOCKED = "blocked"
    TIMEOUT = "timeout"
    # By an operator, or because an automatic repair is no longer needed or allowed.
    CANCELLED = "cancelled"
    # nvidia-smi refused it.
    REFUSED = "refused"
    FAILED = "failed"
    # The agent died, and the next one undid the repair.
    INTERRUPTED = "interrupted"


class RepairProgress(Struct):
    """What the metrics show of repairs. GPUs are named by UUID."""

    stages: dict[str, Stage] = field(default_factory=dict)
    results: Counter[Result] = field(default_factory=Counter)
    given_up: set[str] = field(default_factory=set)
    # What each GPU's repair waits for, and what the automatic reboot does.
    waiting: dict[str, str] = field(default_factory=dict)
    reboot_waiting: str | None = None
    fences: FenceState = FenceState()

    def stage_of(self, gpu_uuid: str) -> Stage | None:
        return self.stages.get(gpu_uuid) or (Stage.WAIT if gpu_uuid in self.waiting else None)

    def with_present_remedy(self, gpu_uuid: str, issue: Issue) -> Issue:
        """Advise waiting instead of a reset, while a repair of the GPU runs or waits to begin."""
        held_back = self.fences.held_back
        is_coming = gpu_uuid in self.waiting and not (held_back and held_back.stops_repairs)
        if issue.action is Action.RESET and (is_coming or gpu_uuid in self.stages):
            return replace(issue, remedy=WAIT_FOR_REPAIR)
        return issue


class Repair(Struct):
    """The repair under way. Each change is entered before it is made, so it may not have been."""

    gpus: tuple[Gpu, ...]
    stage: Stage = field(name="step")
    procedure: str = ""
    # The procedure's own state.
    saved: Raw = field(default_factory=lambda: Raw(b"null"))
    # By UUID, the setup to put back on each GPU that may differ from it now.
    setups: dict[str, Setup] = field(default_factory=dict)
    stopped_hooks: list[str] = field(default_factory=list)
    # The wall time at which nvidia-smi reported success.
    reset_at: float | None = None
    # The wall time of the boot by the same clock, which shows by how much that has been set since.
    booted_at: float | None = None
    # The UUIDs of the GPUs that did not answer, as long as nothing is known to have changed them.
    untouched: list[str] = field(default_factory=list)
    # The UUIDs of the GPUs that must join their fabric again.
    had_fabric: list[str] = field(default_factory=list)
    # The hooks that start pods. They run once the fences are lifted, which may keep those out.
    late_hooks: list[str] = field(default_factory=list)
    needs_fence: bool = True
    # Only those hooks are left to do.
    is_done: bool = False

    def __post_init__(self) -> None:
        # Earlier releases had only these two procedures, and did not store the name.
        if not self.procedure:
            self.procedure = MIG_LAYOUT if self.stage is Stage.PARTITION else RESET
        if any("/" in name or name in ("", ".", "..") for name in self.stopped_hooks):
            raise ValueError("stopped_hooks names something outside the hooks' folder")


class Unrestored(Struct, frozen=True):
    """A GPU that a repair could not restore. It stays fenced; its next reset applies `setup`."""

    gpu: Gpu
    setup: Setup | None


class JournalState(Struct):
    """The content of repair.json. Keys may be added without a new version."""

    version: int
    boot_id: str
    repair: Repair | None = None
    unrestored: dict[str, Unrestored] = field(default_factory=dict, name="stranded")
    # The names of the fences that a repair may have set. What they cover, their schedulers know.
    fences: list[str] = field(default_factory=list)
    # By UUID, the wall times of the automatic resets of the last day.
    attempts: dict[str, list[float]] = field(default_factory=dict)
    # The wall time of the last automatic reboot, and the boot id for as long as that is pending.
    rebooted_at: float | None = None
    reboot_requested_in: str | None = None
    # Whether a repair may have paused managed clients, which have not been resumed since.
    has_paused_clients: bool = False
    # The wall time up to which those clients had withdrawn no device, if that is known.
    all_offered_until: float | None = None
    # The UUIDs of the unhealthy GPUs that those clients may have withdrawn before they were last
    # resumed. A new device plugin would offer them, so they are fenced while they stay unhealthy.
    kept_fenced: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        # 'health clear' could never lift the fence of such a GPU.
        if any(uuid != each.gpu.uuid for uuid, each in self.unrestored.items()):
            raise ValueError("stranded has a GPU under another's UUID")
