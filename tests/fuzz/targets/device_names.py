"""What plugins, DRA, job files and operators call a device."""

import asyncio
import re

from google.protobuf.message import DecodeError
from msgspec.structs import astuple

from fuzz.parser import ARGUMENT, KIB, MIB, Parser, cases, printed, refused, saved, typed
from gpuwarden.agent.options import all_options
from gpuwarden.base.errors import InputError
from gpuwarden.integrations.job_files.source import JobFolder
from gpuwarden.integrations.kubernetes.device_names import (
    parse_dra_name,
    parse_plugin_id,
    uuid_within,
)
from gpuwarden.integrations.kubernetes.pod_resources import messages, parse_reply
from gpuwarden.model.addresses import Address, find_gpu, parse_device_file, parse_device_name
from gpuwarden.model.devices import DEVICE_UUID, Gpu
from gpuwarden.sim import kubelet
from rigs.scheduled import dra, plugin
from rigs.settings import context_of
from test_claims import test_device_plugin_ids
from test_use import UID

_GPU, _MIG = f"GPU-{UID}", f"MIG-{UID}"
_GPUS = (Gpu(0, _GPU, "00000000:1A:00.0"), Gpu(1))
_parse_gres_map = all_options()["gres-map"].parse
_LOOP = asyncio.new_event_loop()


def _is_address(found: Address | None, text: str) -> bool:
    if found is None:
        return False
    uuid, *numbers = astuple(found)
    assert [uuid, found.minor, found.index].count(None) == 2
    assert uuid is None or (re.fullmatch(DEVICE_UUID, uuid) and uuid.lower() in text.lower())
    assert all(each is None or (0 <= each < 10**6 and str(each) in text) for each in numbers)
    return True


def plugin_id(data: bytes) -> bool:
    text = printed(data)
    found = parse_plugin_id(text)
    assert not (found and found.uuid) or uuid_within(text) == found.uuid
    assert (uuid_within(text) or "") in text
    return _is_address(found, text)


def dra_name(data: bytes) -> bool:
    return _is_address(parse_dra_name.__wrapped__(printed(data)), printed(data))


def file_name(data: bytes) -> bool:
    text = typed(data)
    return _is_address(parse_device_name(text) or parse_device_file(text), text)


def gres_map(data: bytes) -> bool:
    text = typed(data)
    try:
        found = _parse_gres_map(text)
    except InputError as error:
        return refused(error)
    assert len(found) <= 1024
    assert all(map(_is_address, found, text.split(",")))
    assert len(found) == text.count(",") + 1
    return True


def gpu_name(data: bytes) -> bool:
    try:
        assert find_gpu(typed(data), _GPUS) in _GPUS
    except InputError as error:
        return refused(error)
    return True


def job_file(data: bytes) -> bool:
    folder = JobFolder(saved("jobs/0", data).parent, context_of())
    _LOOP.run_until_complete(folder.read())
    ids = {job.job_id for job in folder.files.since}
    if problem := folder.statuses()[0].problem:
        assert ids == {""}
        return refused(problem)
    lines = (typed(line).removeprefix("\ufeff") for line in data.splitlines() if len(line) <= 256)
    assert ids - {""} == {line.strip() for line in lines if line.strip().isprintable()} - {""}
    return True


def kubelet_reply(data: bytes) -> bool:
    try:
        pods, claims = parse_reply(messages.Reply.FromString(data), {})
    except DecodeError:
        return False
    assert {claim.pod for claim in claims} <= set(pods)
    return True


_IDS = [each.format(gpu0=_GPU, gpu1=_GPU, at1=_MIG) for each in cases(test_device_plugin_ids)]
_DRA = ("gpu-0", "gpu-1-mig-19-4-1", "gpu-1-mig-1g10gb-me-20-4", "gpu-1-mig-1c3g40gb-9-0")
_REPLY = kubelet.reply([kubelet.pod("ns", "a", main=plugin(*_IDS[:3]) + dra("claim", *_DRA))])
PARSERS = [
    Parser(plugin_id, _IDS, MIB),
    Parser(dra_name, _DRA, MIB),
    Parser(file_name, ("0", "3.1", _GPU, _MIG, "/dev/nvidia1"), ARGUMENT),
    Parser(gres_map, ("2,3,0.1,0.1", "/dev/nvidia1, /dev/nvidia0", f"{_GPU},{_MIG}"), ARGUMENT),
    Parser(gpu_name, ("0", _GPU, "0000:1a:00.0"), ARGUMENT),
    Parser(job_file, ("1.pbs\r\n\n2.pbs\n", "\n".join(map(str, range(64)))), 65 * KIB),
    Parser(kubelet_reply, [_REPLY], MIB),
]
