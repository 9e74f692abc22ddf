"""Decides what the plugin offers to the kubelet, under NVIDIA's resource names and ids."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gpuwarden.integrations.kubernetes.settings import MigStrategy, PluginSettings
from gpuwarden.model.devices import ComputeInstance
from gpuwarden.model.snapshot import Device, DeviceKey

WHOLE_GPUS = "nvidia.com/gpu"


class Allocatable(NamedTuple):
    """What a container can be given: a GPU, or a compute instance of a slice."""

    uuid: str
    device: Device
    member: ComputeInstance | None = None

    @property
    def profile(self) -> str:
        return self.member.profile if self.member else ""


class Offer(NamedTuple):
    """What one device id stands for."""

    target: Allocatable
    # Why it cannot be allocated now. Empty if it can.
    obstacle: str


# By id.
Offers = Mapping[str, Offer]


class LastVerdicts:
    """Lets a healthy device count as healthy during a stall, which is no evidence against it."""

    def __init__(self) -> None:
        self._healthy: set[DeviceKey] = set()

    def apply(self, devices: Sequence[Device]) -> list[Device]:
        result = [
            replace(each, healthy=True)
            if each.healthy is None and each.is_stalled and each.key in self._healthy
            else each
            for each in devices
        ]
        self._healthy = {each.key for each in result if each.healthy}
        return result


def offers_for(
    devices: Sequence[Device], settings: PluginSettings, common_obstacle: str
) -> tuple[dict[str, Offers], str]:
    """Return the offers by resource name, and a warning for the operator, which may be empty."""
    targets = list(_allocatables(devices))
    problem = ""
    profiles = Counter(target.profile for target in targets if target.member)
    if settings.mig_strategy is MigStrategy.SINGLE and profiles:
        # One name must mean one size.
        ((profile, count),) = profiles.most_common(1)
        if count < len(targets):
            problem = (
                f"only the {profile} slices are offered, because --mig-strategy single needs all "
                "devices alike; use mixed, or give every GPU the same slices"
            )
        targets = [target for target in targets if target.profile == profile]

    offers: dict[str, dict[str, Offer]] = defaultdict(dict)
    for target in targets:
        offer = Offer(target, _obstacle(target.device) or common_obstacle)
        suffixes = [f"::{i}" for i in range(settings.replicas)] if settings.replicas > 1 else [""]
        offers[_resource(target, settings)].update({target.uuid + each: offer for each in suffixes})
    return dict(offers), problem


def prefer(
    available: Sequence[str], required: Sequence[str], size: int, *, packed: bool
) -> list[str]:
    """Choose replicas of the least used devices: of one device if `packed`, or else of many."""
    chosen = list(required)
    free: dict[str, list[str]] = defaultdict(list)
    for name in sorted(set(available) - set(required), reverse=True):
        free[_without_replica(name)].append(name)
    taken = Counter(map(_without_replica, chosen))
    while len(chosen) < size and (left := [uuid for uuid in sorted(free) if free[uuid]]):
        uuid = max(
            left, key=lambda each: (taken[each] if packed else -taken[each], len(free[each]))
        )
        chosen.append(free[uuid].pop())
        taken[uuid] += 1
    return chosen


def _without_replica(name: str) -> str:
    return name.partition("::")[0]


def _allocatables(devices: Sequence[Device]) -> Iterator[Allocatable]:
    partitioned = {device.gpu.uuid for device in devices if device.slice}
    for device in devices:
        if device.slice:
            members = zip(device.slice.uuids, device.slice.members, strict=True)
            yield from (
                Allocatable(uuid, device, member) for uuid, member in members if member.profile
            )
        # A GPU that has never answered still counts in the node's capacity.
        elif device.allocatable or (not device.up and device.gpu.uuid not in ("", *partitioned)):
            yield Allocatable(device.gpu.uuid, device)


def _resource(target: Allocatable, settings: PluginSettings) -> str:
    name = WHOLE_GPUS
    if target.member and settings.mig_strategy is MigStrategy.MIXED:
        name = f"nvidia.com/mig-{target.profile.replace('+', '.')}"
    return name + (".shared" if settings.rename_shared and settings.replicas > 1 else "")


def _obstacle(device: Device) -> str:
    if device.healthy is False:
        return f"it is unhealthy ({', '.join(issue.reason for issue in device.issues)})"
    if device.fenced:
        return "it is fenced"
    return "" if device.healthy else "it cannot be read now"
