"""The kubelet's PodResources v1 `List` reply, as far as we read it."""

from itertools import chain
from typing import Any

from gpuwarden.integrations.kubernetes.schema import Schema, message_classes
from gpuwarden.integrations.kubernetes.state import NVIDIA_DRA_DRIVER, Claim, DraDevice
from gpuwarden.model.owners import PodName

LIST = "/v1.PodResourcesLister/List"

_SCHEMA: Schema = {
    "Reply": {1: ("pods", ["bytes"])},
    "Pod": {1: ("name", "string"), 2: ("namespace", "string"), 3: ("containers", ["Container"])},
    "Container": {1: ("name", "string"), 2: ("devices", ["Devices"]), 5: ("claims", ["Claim"])},
    "Devices": {2: ("ids", ["string"])},
    "Claim": {2: ("name", "string"), 3: ("namespace", "string"), 4: ("devices", ["Device"])},
    "Device": {2: ("driver", "string"), 3: ("pool", "string"), 4: ("name", "string")},
}
_api = message_classes(_SCHEMA)

# By a pod's bytes. The kubelet shuffles the pods, but most are the same from reply to reply.
KnownPods = dict[bytes, tuple[PodName, list[Claim]]]


def parse_reply(data: bytes, known: KnownPods | None = None) -> tuple[list[PodName], list[Claim]]:
    """All pods, and their claims with repeats. Updates `known`. Raises protobuf's DecodeError."""
    known = {} if known is None else known
    pods = {each: known.get(each) or _parse_pod(each) for each in _api.Reply.FromString(data).pods}
    known.clear()
    known.update(pods)
    names, claims = zip(*pods.values(), strict=True) if pods else ((), ())
    return list(names), list(chain.from_iterable(claims))


def _parse_pod(data: bytes) -> tuple[PodName, list[Claim]]:
    pod = _api.Pod.FromString(data)
    name, claims = PodName(pod.namespace, pod.name), []
    for container in pod.containers:
        for devices in container.devices:
            claims += [Claim(name, container.name, each) for each in devices.ids]
        for claim in container.claims:
            claims += [Claim(name, container.name, each) for each in _nvidia_devices(claim)]
    return name, claims


def _nvidia_devices(claim: Any) -> list[DraDevice]:
    devices = {(each.driver, each.pool, each.name) for each in claim.devices}
    return [
        DraDevice(claim.namespace, claim.name, pool, name, len(devices))
        for driver, pool, name in sorted(devices)
        if driver == NVIDIA_DRA_DRIVER
    ]
