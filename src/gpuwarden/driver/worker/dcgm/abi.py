"""The structs and codes of libdcgm 3 and 4 that a reading client needs."""

import ctypes
import functools
from ctypes import Structure, Union, c_char, c_double, c_int, c_int64, c_uint, c_ushort
from typing import TypeVar

GPU, SWITCH, GPU_INSTANCE, COMPUTE_INSTANCE, LINK = 1, 3, 4, 5, 6
LINK_DOWN, LINK_UP = 2, 3

NOT_SUPPORTED, UNKNOWN_FIELD, NO_DATA, GPU_LOST, NO_CONNECTION = -6, -13, -14, -18, -21
BAD_ARGUMENT = -1
LIMIT_REACHED, NO_MODULE, IN_USE, NO_PROFILING = -24, -33, -34, -36
NEEDS_ROOT = (-17, -29)
# What an engine answers to a request that is newer than itself.
UNKNOWN_REQUEST = (-12, -20)

# Of DcgmEntityStatus_t.
ENTITY_LOST = 4
ENTITY_OUT_OF_REACH = {3: "inaccessible", 6: "disabled", 7: "detached"}

# What DCGM 3 takes at most, in a group and in one read.
MAX_ENTITIES = 64
MAX_FIELDS = 127
MAX_GPUS = 32
MAX_SWITCHES = 12
# What DCGM 4 lists of one kind of entity.
MAX_LISTED = 1024
# What any release takes in one watch.
MAX_PROFILED_FIELDS = 64


class ConnectParams(Structure):
    revision = 2
    _fields_ = (
        ("version", c_uint),
        ("keep_watches", c_uint),
        ("timeout_ms", c_uint),
        ("is_unix_socket", c_uint),
    )


class UriConnectParams(Structure):
    revision = 1
    _fields_ = (("version", c_uint), ("keep_watches", c_uint), ("timeout_ms", c_uint))


class Pair(Structure):
    _fields_ = (("group", c_uint), ("id", c_uint))


class _Content(Union):
    _fields_ = (
        ("integer", c_int64),
        ("real", c_double),
        ("text", c_char * 256),
        ("blob", c_char * 4096),
    )


class Value(Structure):
    _fields_ = (
        ("version", c_uint),
        ("entity", Pair),
        ("field", c_ushort),
        ("type", c_ushort),
        ("status", c_int),
        ("unused", c_uint),
        ("microseconds", c_int64),
        ("content", _Content),
    )


class Node(Structure):
    _fields_ = (
        ("entity", Pair),
        ("parent", Pair),
        ("gpu_uuid", c_char * 128),
        ("gpu_index", c_uint),
        ("instance_id", c_uint),
        ("compute_instance_id", c_uint),
        ("profile_id", c_uint),
        ("slices", c_uint),
    )


class Hierarchy(Structure):
    revision = 2
    _fields_ = (("version", c_uint), ("count", c_uint), ("nodes", Node * 448))


class MetricGroup(Structure):
    _fields_ = (
        ("major", c_ushort),
        ("minor", c_ushort),
        ("count", c_uint),
        ("fields", c_ushort * 64),
    )


class MetricGroups(Structure):
    revision = 3
    _fields_ = (
        ("version", c_uint),
        ("unused", c_uint),
        ("gpu", c_uint),
        ("count", c_uint),
        ("groups", MetricGroup * 10),
    )


class VersionInfo(Structure):
    revision = 2
    _fields_ = (("version", c_uint), ("text", c_char * 512))


@functools.cache
def link_status(revision: int) -> Structure:
    """Return the buffer for a dcgmNvLinkStatus. DCGM 3 takes revision 3, and DCGM 4 takes 4."""
    ports = {3: 64, 4: 256}[revision]

    class LinkStatus(Structure):
        # Each row has an entity's id, and then the state of each of its links.
        _fields_ = (
            ("version", c_uint),
            ("gpu_count", c_uint),
            ("gpus", c_uint * 19 * MAX_GPUS),
            ("switch_count", c_uint),
            ("switches", c_uint * (1 + ports) * MAX_SWITCHES),
        )

    return LinkStatus(version=ctypes.sizeof(LinkStatus) | revision << 24)


_Versioned = TypeVar(
    "_Versioned", ConnectParams, UriConnectParams, Hierarchy, MetricGroups, VersionInfo
)


def versioned(kind: type[_Versioned], **members: int) -> _Versioned:
    return kind(version=ctypes.sizeof(kind) | kind.revision << 24, **members)
