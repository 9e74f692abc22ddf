"""The course of repairs, and the format of repair.json."""

from collections import Counter
from enum import StrEnum

from msgspec import Struct, field

from gpuwarden.model.devices import Gpu
from gpuwarden.model.setups import Setup


class Step(StrEnum):
    """Of a reset, in order. A change of layout has only the last."""

    FENCE = "fence"
    WAIT = "wait"
    RELEASE = "release"
    RESET = "reset"
    RESTORE = "restore"
    PARTITION = "partition"


class Result(StrEnum):
    SUCCESS = "success"
    # Refused beforehand, by us.
    BLOCKED = "blocked"
    TIMEOUT = "timeout"
    CANCELLED = "cancelled"
    # By nvidia-smi.
    REFUSED = "refused"
    FAILED = "failed"
    # The agent died, and its successor undid it.
    INTERRUPTED = "interrupted"


class RepairProgress(Struct):
    """What the metrics show. The keys are UUIDs."""

    steps: dict[str, Step] = field(default_factory=dict)
    results: Counter[Result] = field(default_factory=Counter)
    given_up: set[str] = field(default_factory=set)


class Repair(Struct):
    """Everything is entered before it is done, so it may not have happened."""

    gpus: tuple[Gpu, ...]
    step: Step
    # By UUID, for the GPUs that may differ from it now.
    setups: dict[str, Setup] = field(default_factory=dict)
    stopped_hooks: list[str] = field(default_factory=list)
    # On the wall clock, when nvidia-smi reported success.
    reset_at: float | None = None
    # The UUIDs that did not answer, as long as nothing is known to have changed them.
    untouched: list[str] = field(default_factory=list)


class Unrestored(Struct, frozen=True):
    """A GPU that a repair could not bring back. It stays fenced, and its setup is owed."""

    gpu: Gpu
    setup: Setup | None


class JournalState(Struct):
    version: int
    boot_id: str
    repair: Repair | None = None
    stranded: dict[str, Unrestored] = field(default_factory=dict)
    # The schedulers' fences that we may have set.
    fences: list[str] = field(default_factory=list)
    # By UUID, on the wall clock, the automatic resets of the last day.
    attempts: dict[str, list[float]] = field(default_factory=dict)
