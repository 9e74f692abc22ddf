"""The interfaces of the health checks: one for a GPU's faults, and one for the node's."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from msgspec import Struct

from gpuwarden.model.devices import Gpu
from gpuwarden.model.health import Fault, Figures, GpuHealth, GpuState, NodeHealth

Subject = TypeVar("Subject")
Stored = TypeVar("Stored", GpuHealth, NodeHealth)


class Expectation(NamedTuple):
    """How many GPUs an option or a scheduler says that the node has."""

    gpu_count: int
    # Who says so, such as "--expect-gpus".
    origin: str
    # Under MIG the figure is one of slices, and so says nothing about the GPUs.
    counts_slices: bool = False


class NodeState(Struct, frozen=True, kw_only=True):
    """What is known of the node as a whole."""

    # The watched GPUs.
    gpus: Sequence[GpuState]
    # Also those that are not watched, and those that NVML has stopped listing.
    known: Sequence[Gpu]
    # How many GPUs NVML lists. None until all have been reported, and while it cannot be asked.
    listed_count: int | None
    # How many of the known GPUs NVML has stopped listing because they are hidden from the agent.
    hidden_count: int = 0
    # Why the driver is down.
    driver_problem: str = ""
    # Whether a repair has closed the driver.
    is_released: bool = False
    # The UUIDs of the GPUs that a repair has fenced.
    under_repair: frozenset[str] = frozenset()
    # The listed GPUs, and those that are passed through or hidden from the agent. None if unknown.
    present_count: int | None = None
    expectations: Sequence[Expectation] = ()
    # For how long the driver as a whole has kept the agent waiting. None if it does not.
    stalled_seconds: float | None = None
    # Whether NVML on disk and the kernel module differ in version. None if unknown.
    has_library_mismatch: bool | None = None


class BaseCheck(ABC, Generic[Subject, Stored]):
    """Finds one family of faults. No method but `read_host` may block or do any I/O.

    If it raises, its subject keeps its issues and is not reported as healthy.
    """

    # The catalogue fields that it needs. The worker reads them whatever else is configured.
    fields: Sequence[str] = ()
    # All that it can find. They also describe the issues that an earlier agent has stored.
    faults: Sequence[Fault]

    @abstractmethod
    def run(self, subject: Subject, stored: Stored | None, now: float, /) -> Sequence[Fault] | None:
        """Return the faults that there are now, or None if the readings cannot tell.

        After None the check's issues stay as they were. A fault may differ from the declared one
        in its action, meaning and remedy. `stored` is None until health.json has been read, and
        `now` is on the monotonic clock. The same readings may be passed more than once.
        """

    def clear(self, subject: Subject | None, stored: Stored, /, *, was_reset: bool) -> None:
        """Accept the past, after `health clear` or a reset. Most checks keep none."""

    def read_host(self, root: Path) -> None:
        """Read the node's proc and sys below `root`, and keep the result in one assignment.

        It runs in a thread every 15 s, so `run` may come first. It is never called if the GPUs
        may be another node's.
        """


class Check(BaseCheck[GpuState, GpuHealth]):
    """Finds one family of faults in a GPU's readings."""

    def compare(self, node: NodeState, now: float) -> None:
        """Look at all GPUs together, before `run` is called for each."""

    def add_figures(self, gpu: GpuState, figures: Figures) -> Figures:
        """Return the figures of a GPU that is up with this check's added, after `run`."""
        return figures


class NodeCheck(BaseCheck[NodeState, NodeHealth]):
    """Finds one family of faults that belong to no single GPU."""


AnyCheck = BaseCheck[Any, Any]
