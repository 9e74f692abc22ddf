"""What commands ask of the running agent, and its answers. Each travels as one line of JSON."""

from msgspec import Struct

from gpuwarden.model.health import Issue

SOCKET_NAME = "control.sock"


class ClearHealth(Struct, frozen=True, tag="clear_health"):
    gpus: tuple[str, ...]


class ClearedGpu(Struct, frozen=True):
    title: str
    cleared: tuple[Issue, ...]
    remaining: tuple[Issue, ...]


class Cleared(Struct, frozen=True, tag="cleared"):
    gpus: tuple[ClearedGpu, ...]
    # Why a restart of the agent would bring the verdicts back.
    unsaved: str


class Refusal(Struct, frozen=True, tag="refusal"):
    message: str


Request = ClearHealth
Reply = Cleared | Refusal
