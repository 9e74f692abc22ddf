"""The status of a ResourceClaim, whose `data` a DRA driver may fill with any JSON."""

import json
import re

import msgspec

from fuzz.parser import KIB, MIB, Parser
from gpuwarden.integrations.kubernetes.claim_status import has_admin_access, reported_uuid
from gpuwarden.integrations.kubernetes.state import NVIDIA_DRA_DRIVER, DraDevice
from gpuwarden.model.devices import DEVICE_UUID

_DEVICE = DraDevice("ns", "claim", "gpu1", "gpu-0")
_NAMED = {"driver": NVIDIA_DRA_DRIVER, "pool": _DEVICE.pool, "device": _DEVICE.name}
_GPU, _SLICE = (f"{each}-8f2a9c1e-0b7d-4e55-a3c6-19d4f7e2b801" for each in ("GPU", "MIG"))


# What the API server enforces.
class _Entry(msgspec.Struct, rename="camel"):
    driver: str
    pool: str
    device: str
    admin_access: bool | None = None


class _Results(msgspec.Struct):
    results: list[_Entry] | None = None


class _Allocation(msgspec.Struct):
    devices: _Results | None = None


class _Status(msgspec.Struct):
    allocation: _Allocation | None = None
    devices: list[_Entry] | None = None


def claim_status(data: bytes) -> bool:
    try:
        claim = {"status": msgspec.json.decode(data)}
        status = msgspec.convert(claim["status"], _Status)
    except (ValueError, RecursionError):
        return False
    if has_admin_access(claim, _DEVICE):
        assert any(each.admin_access for each in status.allocation.devices.results)
    if uuid := reported_uuid(claim, _DEVICE):
        assert re.fullmatch(DEVICE_UUID, uuid)
        assert any((e.pool, e.device) == (_DEVICE.pool, _DEVICE.name) for e in status.devices)
    return bool(uuid)


def device_data(data: bytes) -> bool:
    return claim_status(_status("DATA").encode().replace(b'"DATA"', data))


def nested_data(data: bytes) -> bool:
    """Each byte is one level around a UUID, since mutations seldom close what they open."""
    opening = b"".join(b"[" if each % 2 else b'{"a":' for each in data)
    closing = b"".join(b"]" if each % 2 else b"}" for each in reversed(data))
    return device_data(opening + json.dumps(_GPU).encode() + closing)


def _status(data: object) -> str:
    allocation = {"devices": {"results": [_NAMED | {"adminAccess": True}]}}
    return json.dumps({"allocation": allocation, "devices": [_NAMED | {"data": data}]})


_DATA = ({"uuid": _GPU}, {"parentUUID": _GPU, "slices": [{"uuid": _SLICE}, 1, None]})
# The API server takes objects of 3 MiB.
PARSERS = [
    Parser(claim_status, [*map(_status, _DATA)], 3 * MIB),
    Parser(device_data, [*map(json.dumps, _DATA)], 3 * MIB),
    Parser(nested_data, ["ab", "b" * 600], 8 * KIB),
]
