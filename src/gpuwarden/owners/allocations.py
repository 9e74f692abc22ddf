"""Counts how long each device has been allocated, and restarts profiling for a new owner."""

from collections.abc import Callable, Collection, Sequence

from msgspec.structs import replace

from gpuwarden.model.snapshot import Device, DeviceKey
from gpuwarden.owners.resolver import Resolver

# Cycles are further apart than this only when the agent stood still.
_LONGEST_STEP = 10.0


class Allocations:
    """What is kept about allocations from one cycle to the next."""

    def __init__(self, drop_baseline: Callable[[str, int | None], None]) -> None:
        self._drop_baseline = drop_baseline
        self._dropped_for: dict[DeviceKey, float] = {}
        self._seconds: dict[tuple[DeviceKey, object], float] = {}
        self._allocated: set[tuple[DeviceKey, object]] = set()
        self._counted_until = 0.0

    def advance(
        self,
        devices: Sequence[Device],
        resolvers: Sequence[Resolver],
        now: float,
        partly_read: Collection[str],
    ) -> tuple[Device, ...]:
        """Return the devices with their allocated seconds, where their allocation is known.

        A slice that is missing from a `partly_read` GPU may still exist, and keeps its seconds.
        """
        newest: dict[DeviceKey, float] = {}
        for key, since in (item for each in resolvers for item in each.newly_allocated.items()):
            newest[key] = max(since, newest.get(key, since))
        for key, since in newest.items():
            if self._dropped_for.get(key) != since:
                self._drop_baseline(*key)
        self._dropped_for = newest

        step, self._counted_until = now - self._counted_until, now
        present: dict[tuple[DeviceKey, object], Device] = {
            (each.key, each.slice and each.slice.identity): each for each in devices
        }
        counted = self._allocated if step <= _LONGEST_STEP else set()
        unseen = {key: kept for key, kept in self._seconds.items() if key[0][0] in partly_read}
        self._seconds = unseen | {
            identity: self._seconds.get(identity, 0.0) + (step if identity in counted else 0.0)
            for identity in present
        }
        self._allocated = {identity for identity, device in present.items() if device.allocated}
        return tuple(
            device
            if device.allocated is None
            else replace(device, allocated_seconds=round(self._seconds[identity], 3))
            for identity, device in present.items()
        )
