"""Reads the UUIDs that NVIDIA's DRA driver publishes for this node's devices."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

from gpuwarden.integrations.kubernetes import api
from gpuwarden.integrations.kubernetes.state import NVIDIA_DRA_DRIVER
from gpuwarden.integrations.kubernetes.watch import Watch

_PATHS = [f"{each}/resourceslices" for each in api.DRA_APIS]
_SELECTOR = "spec.nodeName={},spec.driver=" + NVIDIA_DRA_DRIVER

_Item = TypeVar("_Item")


class ResourceSlice(NamedTuple):
    """The parts of a ResourceSlice that gpuwarden uses."""

    pool: str
    generation: int
    slices_in_pool: int
    # By device name.
    uuids: dict[str, str]
    # Whether it offers MIG slices that the driver creates only on demand.
    makes_slices: bool


def watch_slices(node: str, changed: Callable[[], None]) -> Watch[ResourceSlice]:
    return Watch("resourceslices", _PATHS, _SELECTOR.format(node), reduce_slice, changed)


async def list_slices(
    client: api.Client, node: str, reduce: Callable[[api.Body], _Item]
) -> list[_Item]:
    """List the node's ResourceSlices once. A cluster without DRA has none."""
    with api.ignoring(api.NOT_FOUND):
        found, _ = await api.first_found(
            _PATHS, lambda path: client.list(path, _SELECTOR.format(node), reduce)
        )
        return list(found.values())
    return []


def reduce_slice(body: api.Body) -> ResourceSlice:
    spec = body["spec"]
    uuids, makes_slices = {}, bool(spec.get("sharedCounters"))
    for device in spec.get("devices") or ():
        attributes = attributes_of(device)
        if uuid := attributes.get("uuid"):
            uuids[device["name"]] = uuid
        elif "parentUUID" in attributes:
            makes_slices = True
    pool = spec["pool"]
    return ResourceSlice(
        pool["name"], pool.get("generation", 0), pool["resourceSliceCount"], uuids, makes_slices
    )


def attributes_of(device: api.Body) -> dict[str, str]:
    """Return a device's attributes, named without the driver's prefix. Only texts have a value."""
    attributes = (device.get("basic") or device).get("attributes") or {}  # "basic": v1beta1
    return {
        key.removeprefix(f"{NVIDIA_DRA_DRIVER}/"): value.get("string", "")
        for key, value in attributes.items()
    }


def published_uuids(slices: Iterable[ResourceSlice]) -> dict[tuple[str, str], str]:
    """Return the UUIDs by pool and device name, from each pool's newest complete generation."""
    generations = defaultdict(list)
    for each in slices:
        generations[each.pool, each.generation].append(each)
    newest = {
        pool: members
        for (pool, _), members in sorted(generations.items(), key=lambda item: item[0])
        if all(each.slices_in_pool == len(members) for each in members)
    }
    return {
        (pool, name): uuid
        for pool, members in newest.items()
        for each in members
        for name, uuid in each.uuids.items()
    }
