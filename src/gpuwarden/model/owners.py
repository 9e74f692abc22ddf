"""Who holds a device."""

from enum import StrEnum

from msgspec import Struct

KUBELET = "kubelet"
PROCESS = "process"

Labels = tuple[tuple[str, str], ...]


class Owner(Struct, frozen=True):
    """The numbers are there only where several owners from one source share the device."""

    source: str
    labels: Labels
    share: float | None = None
    memory: int | None = None
    utilisation: float | None = None


class Unresolved(StrEnum):
    """Why a claim has no device."""

    NOT_FOUND = "not_found"
    NO_PLACEMENT = "no_placement"
    CONFLICT = "conflict"
    UNKNOWN_NAME = "unknown_name"
    UNCONFIRMED = "unconfirmed"
    SLOW_KUBELET = "slow_kubelet"
