"""The kubelet's PodResources v1 `List` reply, as far as we read it."""

from typing import Any

from gpuwarden.kubernetes.schema import Schema, message_classes
from gpuwarden.model.claims import NVIDIA_DRA_DRIVER, Claim, DraDevice, PodName

LIST = "/v1.PodResourcesLister/List"

_SCHEMA: Schema = {
    "Reply": {1: ("pods", ["Pod"])},
    "Pod": {1: ("name", "string"), 2: ("namespace", "string"), 3: ("containers", ["Container"])},
    "Container": {1: ("name", "string"), 2: ("devices", ["Devices"]), 5: ("claims", ["Claim"])},
    "Devices": {2: ("ids", ["string"])},
    "Claim": {2: ("name", "string"), 3: ("namespace", "string"), 4: ("devices", ["Device"])},
    "Device": {2: ("driver", "string"), 3: ("pool", "string"), 4: ("name", "string")},
}
_Reply = message_classes(_SCHEMA).Reply


def parse_reply(data: bytes) -> tuple[list[PodName], list[Claim]]:
    """All pods, and their claims with repeats. Raises protobuf's DecodeError."""
    pods, claims = [], []
    for pod in _Reply.FromString(data).pods:
        name = PodName(pod.namespace, pod.name)
        pods.append(name)
        for container in pod.containers:
            for devices in container.devices:
                claims += [Claim(name, container.name, each) for each in devices.ids]
            for claim in container.claims:
                claims += [Claim(name, container.name, each) for each in _nvidia_devices(claim)]
    return pods, claims


def _nvidia_devices(claim: Any) -> list[DraDevice]:
    devices = {(each.driver, each.pool, each.name) for each in claim.devices}
    return [
        DraDevice(claim.namespace, claim.name, pool, name, len(devices))
        for driver, pool, name in sorted(devices)
        if driver == NVIDIA_DRA_DRIVER
    ]
