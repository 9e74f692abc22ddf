"""What is to be fenced, the limit for the fleet, and what the metrics show of both."""

import math
import re
from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct

from gpuwarden.base.errors import InputError
from gpuwarden.base.text import quoted
from gpuwarden.model.devices import Gpu, Slice
from gpuwarden.model.health import Issue

# How the reason of a fence begins if no operator has asked for it. Other nodes read these.
QUARANTINE, AUTOMATIC = "quarantine: ", "automatic "
_MAX_LIMIT = 100_000


class Verdict(NamedTuple):
    """A fatal issue of a slice, a whole GPU, or, without a GPU, of the node."""

    issue: Issue
    # One that is missing has NO_INDEX, and one that has never answered has no UUID.
    gpu: Gpu | None = None
    slice: Slice | None = None


class Scope(Struct, frozen=True):
    """All that new work must be kept off. A fence may have to cover more."""

    gpus: tuple[Gpu, ...] = ()
    # Those of other GPUs.
    slices: tuple[tuple[Gpu, Slice], ...] = ()
    is_whole_node: bool = False
    # One line of printable text for operators, which names each GPU and its cause.
    reason: str = ""
    # More may need the fence than is known now, so nothing that is fenced may be given back.
    is_partial: bool = False

    def __bool__(self) -> bool:
        return bool(self.gpus or self.slices or self.is_whole_node)

    @property
    def all_gpus(self) -> Sequence[Gpu]:
        """The GPUs that are concerned, whole or in part."""
        return list(dict.fromkeys((*self.gpus, *(gpu for gpu, _ in self.slices))))

    def concerns(self, gpu_uuid: str) -> bool:
        return self.is_whole_node or any(gpu.uuid == gpu_uuid for gpu in self.all_gpus)


def is_automatic(reason: str) -> bool:
    """Whether a fence with this reason counts towards --quarantine-limit."""
    return reason.startswith((QUARANTINE, AUTOMATIC))


class Limit(Struct, frozen=True):
    """How many nodes may be under automatic fences or repairs: a count, or a percentage."""

    amount: float
    is_percentage: bool = False

    def of(self, gpu_nodes: int) -> int:
        """Work out the count for a fleet. It is at least 1."""
        return max(
            1, math.floor(self.amount * gpu_nodes / 100 if self.is_percentage else self.amount)
        )


def parse_limit(text: str) -> Limit:
    """Parse a text such as 3 or 10%. Raises InputError."""
    found = re.fullmatch(r"([0-9]{1,3}(?:\.[0-9]{1,3})?) ?%", text)
    if found and 0 < float(found[1]) <= 100:
        return Limit(float(found[1]), is_percentage=True)
    if re.fullmatch(r"[0-9]{1,6}", text) and 0 < int(text) <= _MAX_LIMIT:
        return Limit(int(text))
    raise InputError(
        f"{quoted(text)} is not a limit; give a number of nodes from 1 to {_MAX_LIMIT}, or a share "
        "such as 10%"
    )


class Hindrance(StrEnum):
    """Why the agent does not fence or repair by itself."""

    PAUSED = "paused"
    LIMIT = "limit"
    # It cannot find out how many nodes are fenced, or whether automation is paused.
    NO_COUNT = "no_count"
    NO_FENCE = "no_fence"


class HeldBack(Struct, frozen=True):
    """What holds automation back now."""

    hindrance: Hindrance
    # The cause and the remedy.
    text: str

    @property
    def stops_repairs(self) -> bool:
        """Whether automatic resets stop too. Without a fence, an idle GPU can still be reset."""
        return self.hindrance is not Hindrance.NO_FENCE


class FenceState(Struct, frozen=True):
    """What the agent last found and did."""

    # By name, what each of the fences that it has set does.
    fences: dict[str, str] = {}
    # What --quarantine keeps work off now.
    quarantined: Scope = Scope()
    held_back: HeldBack | None = None
    # None is unknown.
    is_paused: bool | None = None
    # Why a fence cannot be set or lifted.
    problem: str = ""
