"""The GpuRepair resource, through which a user of the API server asks a node for a repair."""

from enum import StrEnum

from msgspec import Struct

GROUP, VERSION, KIND, PLURAL = "gpuwarden.io", "v1", "GpuRepair", "gpurepairs"
PATH = f"/apis/{GROUP}/{VERSION}/{PLURAL}"
# The chart's definition of the resource has the same limits.
MAX_LINES, MAX_LINE, MAX_MESSAGE = 100, 512, 2048


class RepairAction(StrEnum):
    RESET = "Reset"
    MIG_LAYOUT = "MigLayout"
    CLEAR_HEALTH = "ClearHealth"


class Phase(StrEnum):
    """How far a request has got. One that no agent has seen has no phase."""

    # The agent has seen it, and another repair of the node comes first.
    QUEUED = "Queued"
    WAITING = "Waiting"
    RUNNING = "Running"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"
    CANCELLED = "Cancelled"
    # Nothing was changed, because the request is invalid or the agent may not carry it out.
    REJECTED = "Rejected"
    # Nothing was changed, because no agent saw the request in time.
    EXPIRED = "Expired"

    @property
    def is_final(self) -> bool:
        return self not in (Phase.QUEUED, Phase.WAITING, Phase.RUNNING)


class RepairSpec(Struct, frozen=True, kw_only=True, rename="camel", omit_defaults=True):
    """What is asked for. The API server lets nobody change it."""

    node_name: str
    action: RepairAction
    # Each is an index, a UUID or a PCI bus id. For a layout, none means every GPU.
    gpus: tuple[str, ...] = ()
    # As `gpuwarden mig apply` takes it on its command line, or "off" or "on" for the MIG mode.
    layout: str = ""
    evict: bool = False
    # How long to wait until the GPUs are free. None is the agent's --reset-wait.
    wait_seconds: int | None = None
    dry_run: bool = False
    # The agent began this repair itself, and the resource only shows it.
    automatic: bool = False


class RepairStatus(Struct, frozen=True, kw_only=True, rename="camel", omit_defaults=True):
    """What the node's agent reports. Times are in RFC 3339."""

    phase: Phase | None = None
    waiting_for: str = ""
    # The result or the cause, as a sentence.
    message: str = ""
    # The last lines that the command on the node would have printed, and the number before them.
    progress: tuple[str, ...] = ()
    progress_skipped: int = 0
    started_at: str = ""
    finished_at: str = ""
    # When an agent last wrote the status. Unlike the other times, it is by the API server's clock.
    seen_at: str = ""
    # The agent that has taken the request. No other carries it out.
    agent_id: str = ""

    @property
    def is_final(self) -> bool:
        return bool(self.phase and self.phase.is_final)
