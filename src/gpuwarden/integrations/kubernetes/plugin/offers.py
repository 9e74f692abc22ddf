"""From the node's devices to what is offered, under NVIDIA's resource names and ids."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gpuwarden.integrations.kubernetes.plugin.settings import MigStrategy, PluginSettings
from gpuwarden.model.devices import ComputeInstance
from gpuwarden.model.snapshot import Device

WHOLE_GPUS = "nvidia.com/gpu"


class Unit(NamedTuple):
    """What a container can be given: a GPU, or a compute instance of a slice."""

    uuid: str
    device: Device
    member: ComputeInstance | None = None

    @property
    def profile(self) -> str:
        return self.member.profile if self.member else ""


class Offer(NamedTuple):
    unit: Unit
    # Why it may not be handed out now.
    obstacle: str


# By id.
Offers = Mapping[str, Offer]


def offers_for(
    devices: Sequence[Device], settings: PluginSettings, common_obstacle: str
) -> tuple[dict[str, Offers], str]:
    """By resource name, and what the operator should know."""
    units = list(_units(devices))
    problem = ""
    profiles = Counter(unit.profile for unit in units if unit.member)
    if settings.mig_strategy is MigStrategy.SINGLE and profiles:
        # One name must mean one size.
        ((profile, count),) = profiles.most_common(1)
        if count < len(units):
            problem = (
                f"only the {profile} slices are offered, since --mig-strategy single needs all "
                "devices alike; use mixed, or give every GPU the same slices"
            )
        units = [unit for unit in units if unit.profile == profile]

    offers: dict[str, dict[str, Offer]] = defaultdict(dict)
    for unit in units:
        offer = Offer(unit, _obstacle(unit.device) or common_obstacle)
        suffixes = [f"::{i}" for i in range(settings.replicas)] if settings.replicas > 1 else [""]
        offers[_resource(unit, settings)].update({unit.uuid + each: offer for each in suffixes})
    return dict(offers), problem


def prefer(
    available: Sequence[str], required: Sequence[str], size: int, *, packed: bool
) -> list[str]:
    """Replicas of the least used devices: all of one if `packed`, else of as many as can be."""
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


def _units(devices: Sequence[Device]) -> Iterator[Unit]:
    partitioned = {device.gpu.uuid for device in devices if device.slice}
    for device in devices:
        if device.slice:
            members = zip(device.slice.uuids, device.slice.members, strict=True)
            yield from (Unit(uuid, device, member) for uuid, member in members if member.profile)
        # One that has never answered still counts in the node's capacity.
        elif device.allocatable or (not device.up and device.gpu.uuid not in ("", *partitioned)):
            yield Unit(device.gpu.uuid, device)


def _resource(unit: Unit, settings: PluginSettings) -> str:
    name = WHOLE_GPUS
    if unit.member and settings.mig_strategy is MigStrategy.MIXED:
        name = f"nvidia.com/mig-{unit.profile.replace('+', '.')}"
    return name + (".shared" if settings.rename_shared and settings.replicas > 1 else "")


def _obstacle(device: Device) -> str:
    if device.healthy is False:
        return f"it is unhealthy ({', '.join(issue.reason for issue in device.issues)})"
    if device.fenced:
        return "it is fenced"
    return "" if device.healthy else "it cannot be read now"
