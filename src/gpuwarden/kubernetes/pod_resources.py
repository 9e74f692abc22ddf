"""The kubelet's PodResources v1 `List` reply, as far as we read it."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from gpuwarden.model.claims import NVIDIA_DRA_DRIVER, Claim, DraDevice, PodName

LIST = "/v1.PodResourcesLister/List"

# Each message's fields by number. A list is a repeated field; protobuf skips all other fields.
_SCHEMA: dict[str, dict[int, tuple[str, str | list[str]]]] = {
    "Reply": {1: ("pods", ["Pod"])},
    "Pod": {1: ("name", "string"), 2: ("namespace", "string"), 3: ("containers", ["Container"])},
    "Container": {1: ("name", "string"), 2: ("devices", ["Devices"]), 5: ("claims", ["Claim"])},
    "Devices": {2: ("ids", ["string"])},
    "Claim": {2: ("name", "string"), 3: ("namespace", "string"), 4: ("devices", ["Device"])},
    "Device": {2: ("driver", "string"), 3: ("pool", "string"), 4: ("name", "string")},
}


def _reply_class() -> Any:
    """Built at run time, since generated code would tie us to one release of protobuf."""
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="pod_resources.proto", syntax="proto3")
    for message_name, fields in _SCHEMA.items():
        message = file.message_type.add(name=message_name)
        for number, (name, kind) in fields.items():
            field = message.field.add(name=name, number=number, type=kinds.TYPE_STRING)
            field.label = kinds.LABEL_REPEATED if isinstance(kind, list) else kinds.LABEL_OPTIONAL
            if isinstance(kind, list) and kind != ["string"]:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{kind[0]}"
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Reply"))


_Reply = _reply_class()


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
