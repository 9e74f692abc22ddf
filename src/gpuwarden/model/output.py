"""The interface of whatever passes the node's state on."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

from gpuwarden.model.health import XidEvent
from gpuwarden.model.snapshot import Device, DeviceKey, Family, NodeVerdict, Snapshot, SourceStatus

if TYPE_CHECKING:  # it loads asyncio, which `gpuwarden cluster` does without
    from gpuwarden.model.tracking import RepairQueue


class Output:
    """Passes the node's state on: to a web server, the kubelet or the API server.

    Override what the output needs. No method but `flush` may wait: do I/O in a task of your own.
    After an exception the source `name` is down, and the other outputs go on.
    """

    name: str
    # Whether only some clients may see it. Local users then need rights for `status` too.
    restricts_access = False
    # Whether it gives the devices to a scheduler, and so itself keeps work off unhealthy ones.
    hands_out_devices = False
    # Whether `report_new_owner` has the GPU read at once. If no output does, the device's profiling
    # begins again, so that the new owner's first values do not cover its predecessor's time.
    reads_for_new_owner = False

    def start(self) -> None:
        """Hand the output's tasks to `Tasks.supervise`."""

    def node_changed(self, node: NodeVerdict) -> None:
        """Take the node's own health and its missing GPUs. `devices_changed` follows at once."""

    def devices_changed(self, devices: Sequence[Device]) -> None:
        """Take the devices and their health, before the agent waits for their owners."""

    def own_families(self) -> Sequence[Family]:
        """List the output's own metrics, for the cycle that is about to be published."""
        return ()

    def publish(self, snapshot: Snapshot, families: Sequence[Family]) -> None:
        """Take the result of a cycle."""

    def report_new_owner(self, device: DeviceKey) -> None:
        """Take a device that has changed hands. Its new owner is shown with its next reading."""

    def report_xid(self, event: XidEvent) -> None:
        """Take an XID that has just occurred."""

    def report_repair(self, reason: str, message: str, *, is_warning: bool) -> None:
        """Take the result of a repair. `reason` is one word, such as GPUReset."""

    def reload(self) -> None:
        """Read the output's files again, as SIGHUP asks."""

    def statuses(self) -> Sequence[SourceStatus]:
        return ()

    async def flush(self) -> None:
        """Send what is left. The agent is stopping, and cancels this after 2 s."""


class RepairsOutput(Output, ABC):
    """An output that asks for repairs, and shows them. An agent has one at most."""

    @abstractmethod
    def connect(self, queue: "RepairQueue") -> None:
        """Take the agent's repairs. It is called before `start`."""
