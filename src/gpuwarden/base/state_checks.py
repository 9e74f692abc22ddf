"""What a state file may hold beyond its types, since its values go to metrics and the driver."""

from msgspec import Struct

_MAX_ENTRIES = 2000
# A simulated machine's boot id has its path in it.
_LONGEST_TEXT = 8192
# Every fraction is a time on the wall clock.
_LATEST = 1e12
# NVML takes 32 bits, and ctypes would drop the others without a word.
_USUAL = range(2**32)
_WIDE = dict.fromkeys(("count", "accepted_ecc_errors"), range(2**64))
_WIDE["kernel_log_position"] = range(-1, 2**64)


def check(value: object, name: str = "the file") -> None:
    """Raises ValueError for what no agent can have written."""
    match value:
        case str():
            if len(value) > _LONGEST_TEXT or "\0" in value:
                raise ValueError(f"{name} has a NUL, or over {_LONGEST_TEXT} characters")
        case int() if value not in _WIDE.get(name, _USUAL):
            raise ValueError(f"{name} is out of range")
        case float() if not abs(value) < _LATEST:
            raise ValueError(f"{name} is no time")
        case list() | tuple() | dict():
            if len(value) > _MAX_ENTRIES:
                raise ValueError(f"{name} has over {_MAX_ENTRIES} entries")
            for each in (*value, *value.values()) if isinstance(value, dict) else value:
                check(each, name)
        case Struct():
            for field in value.__struct_fields__:
                check(getattr(value, field), field)
