"""The parts of a fuzz target, and the checks that apply to every parser."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

ROOT = Path(__file__).parents[2]
KIB, MIB = 2**10, 2**20
# Linux passes no longer argument or variable.
ARGUMENT = 128 * KIB
_MAX_MESSAGE_LENGTH = 1000


class Parser(NamedTuple):
    """One parser. `check` returns whether it accepted an input of up to `size` bytes."""

    check: Callable[[bytes], bool]
    seeds: Sequence[str | bytes]
    size: int

    @property
    def name(self) -> str:
        return self.check.__name__

    @property
    def inputs(self) -> list[bytes]:
        return [each.encode() if isinstance(each, str) else each for each in self.seeds]


def refused(error: Exception | str) -> bool:
    """Check that a message is one short line that can be sent as UTF-8, and return False."""
    message = str(error)
    assert 0 < len(message) <= _MAX_MESSAGE_LENGTH, f"a message of {len(message)} characters"
    assert message.isprintable(), ascii(message)
    return False


def typed(data: bytes) -> str:
    """Decode bytes as Python decodes an argument or a file's name."""
    return data.decode(errors="surrogateescape")


def printed(data: bytes) -> str:
    """Decode bytes as gpuwarden decodes what a program or the kernel prints."""
    return data.decode(errors="replace")


def scratch() -> Path:
    return Path(os.environ["FUZZ_SCRATCH"])


def saved(name: str, data: bytes) -> Path:
    """Write a file in the scratch folder, and return its path."""
    path = scratch() / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)  # ext4 flushes a file that is overwritten
    path.write_bytes(data)
    return path


def stored(name: str) -> bytes:
    """Return a file of tests/stored/ without its blanks, which would only dilute mutations."""
    return msgspec.json.format((ROOT / "tests/stored" / name).read_bytes(), indent=-1)


def cases(test: Any) -> list[Any]:
    """Return the first value of each case of a parametrised test."""
    (mark,) = (each for each in test.pytestmark if each.name == "parametrize")
    return [getattr(case, "values", case)[0] for case in mark.args[1]]
