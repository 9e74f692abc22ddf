"""The UUIDs that NVIDIA's DRA driver publishes for this node's devices."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from lightkube.generic_resource import create_global_resource

from gpuwarden.integrations.kubernetes.api import DRA_GROUP, DRA_VERSIONS, Watch
from gpuwarden.integrations.kubernetes.state import NVIDIA_DRA_DRIVER

VERSIONS = [
    create_global_resource(DRA_GROUP, version, "ResourceSlice", "resourceslices")
    for version in DRA_VERSIONS
]


class ResourceSlice(NamedTuple):
    pool: str
    generation: int
    slices_in_pool: int
    uuids: dict[str, str]
    # It offers slices that do not exist yet.
    makes_slices: bool


def selection(node: str) -> dict[str, Any]:
    return {"fields": {"spec.nodeName": node, "spec.driver": NVIDIA_DRA_DRIVER}}


def watch_slices(node: str, changed: Callable[[], None]) -> Watch[ResourceSlice]:
    return Watch("resourceslices", VERSIONS, selection(node), reduce_slice, changed)


def reduce_slice(body: Mapping[str, Any]) -> ResourceSlice:
    spec = body["spec"]
    uuids, makes_slices = {}, bool(spec.get("sharedCounters"))
    for device in spec.get("devices") or ():
        attributes = (device.get("basic") or device).get("attributes") or {}  # "basic": v1beta1
        uuid = attributes.get("uuid") or attributes.get(f"{NVIDIA_DRA_DRIVER}/uuid") or {}
        if uuid.get("string"):
            uuids[device["name"]] = uuid["string"]
        elif not attributes.keys().isdisjoint(("parentUUID", f"{NVIDIA_DRA_DRIVER}/parentUUID")):
            makes_slices = True
    pool = spec["pool"]
    return ResourceSlice(
        pool["name"], pool.get("generation", 0), pool["resourceSliceCount"], uuids, makes_slices
    )


def published_uuids(slices: Iterable[ResourceSlice]) -> dict[tuple[str, str], str]:
    """By pool and device name, from each pool's newest generation that is complete."""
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
