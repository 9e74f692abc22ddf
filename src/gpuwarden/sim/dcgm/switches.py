"""The simulated engine's NVSwitch module, which has its own watches and its own sampling."""

import math
from collections.abc import Iterable

from gpuwarden.sim import links
from gpuwarden.sim.dcgm.fields import BLANK_INTEGER, Value, release_of
from gpuwarden.sim.state import State

SWITCH, LINK = 3, 6
Entity = tuple[int, int]
# DCGM's time of a sample, and its value.
Timed = tuple[float, Value]

_DISABLED, _DOWN, _UP = 1, 2, 3
_ERROR_CODES = (782, 783, 856, 857)
_TEXTS = (877, 878, 898, 1524)
_OF_FIRST_NVSDM = {701, 705, 780, 781, 858, 861, 862, 878}
_ADDED_IN_4_6 = {784, 785, *range(863, 878), 1524}
# The byte totals, each with the throughput field that counts the same traffic.
_BYTE_TOTALS = {1655: 780, 1656: 781, 1695: 861, 1696: 862}
_OF_ACTIVE_PORTS = {*range(780, 786), 1655, 1656}


class _RoundFailedError(Exception):
    """NVSDM has refused one field, for which DCGM discards all that were due with it."""


def backend_of(state: State) -> str:
    return "NVSDM" if any(gpu.model.capability >= (10, 0) for gpu in state.gpus) else "NSCQ"


def ports_of(state: State) -> dict[int, range]:
    """Return each switch's ports that have a GPU. The GPUs' links are spread evenly."""
    total = sum(gpu.model.nvlinks for gpu in state.gpus if links.has_switch(state, gpu))
    count, first = (2, 1) if backend_of(state) == "NVSDM" else (4, 0)
    return {n: range(first, first + len(range(n, total, count))) for n in range(count) if total}


def link_id(state: State, switch: int, port: int) -> int:
    """Pack a link as dcgm_link_t does in the engine's release."""
    release = _release(state)
    if backend_of(state) == "NVSDM" and release < (4, 6):
        ports = ports_of(state)
        return sum(len(ports[each]) for each in range(switch)) + port - 1
    shift = 16 if release < (4,) else 40 if release < (4, 3) else 24
    return (SWITCH | port << 8 | switch << shift) & 0xFFFFFFFF


def links_of(state: State) -> dict[int, tuple[int, int]]:
    """Return each link's switch and port, by its id."""
    pairs = ((switch, port) for switch, ports in ports_of(state).items() for port in ports)
    return {link_id(state, *each): each for each in pairs}


def link_state(state: State, switch: int, port: int) -> int:
    faults = {"off": _DISABLED, "down": _DOWN}
    return faults.get(_fault(state, switch, port), _UP)


def exists(state: State, entity: Entity) -> bool:
    return entity[1] in (ports_of(state) if entity[0] == SWITCH else links_of(state))


def blank(field: int) -> Value:
    return "<<<NULL>>>" if field in _TEXTS else BLANK_INTEGER


class SwitchModule:
    """One client's watches of switches and links, and their last samples."""

    def __init__(self) -> None:
        # When each watch began, and its period.
        self.watches: dict[tuple[Entity, int], tuple[float, float]] = {}
        self.cache: dict[tuple[Entity, int], Timed] = {}
        self._sampled: dict[float, float] = {}

    def watch(self, keys: Iterable[tuple[Entity, int]], now: float, period: float) -> None:
        self.watches |= dict.fromkeys(keys, (now, period))
        self._sampled.pop(period, None)

    def sample(self, state: State, now: float) -> None:
        """Take a round of the watches of each period that is due."""
        for period, since in {period: since for since, period in self.watches.values()}.items():
            at = now - (now - since) % period
            if at > self._sampled.get(period, -math.inf) + 1e-4:
                self._sampled[period], places = at, links_of(state)
                keys = [key for key, (_, its) in self.watches.items() if its == period]
                try:
                    taken = {key: _sample(state, places, *key, at) for key in keys}
                except _RoundFailedError:
                    continue
                self.cache |= {key: each for key, each in taken.items() if each}


def _release(state: State) -> tuple[int, ...]:
    assert state.dcgm
    return release_of(state.dcgm.version)


def _fault(state: State, switch: int, port: int | None = None) -> str:
    return state.switch_faults.get(str(switch) if port is None else f"{switch}:{port}", "")


def _sample(
    state: State, places: dict[int, tuple[int, int]], entity: Entity, field: int, at: float
) -> Timed | None:
    switch, port = (entity[1], None) if entity[0] == SWITCH else places[entity[1]]
    is_nvsdm, fault = backend_of(state) == "NVSDM", _fault(state, switch, port)
    known = _OF_FIRST_NVSDM | (_ADDED_IN_4_6 if _release(state) >= (4, 6) else set())
    known |= {898, *_BYTE_TOTALS} if _release(state) >= (4, 7) else set()
    is_inactive = fault in ("down", "off")
    if is_nvsdm and (field not in known or (is_inactive and field in _OF_ACTIVE_PORTS)):
        raise _RoundFailedError
    if _fault(state, switch) == "silent":
        return None
    if field in _ERROR_CODES:
        # It carries the error's own time, which never changes.
        code = int(fault.partition("=")[2] or 0) if field in (782, 856) else 0
        return (state.driver_loaded if code else 0.0), code
    seconds = max(0, int(at - state.driver_loaded))
    values = _of_switch(switch, seconds) if port is None else _of_link(switch, port, seconds)
    if port is not None:
        values[870] = {"off": 0, "down": 0 if is_nvsdm else 3}.get(fault, 2)
    if is_nvsdm:
        values |= {878: str(0xB8CE << 32 | switch << 8 | (port or 0)), 1524: "35.2014.1500"}
        values[898] = f"MF0;switch{switch}"
    if (throughput := _BYTE_TOTALS.get(field)) in values:
        # A port's counter is in words of 4 bytes, and NSCQ's in Mibit.
        return at, int(values[throughput]) * (4 if is_nvsdm else 2**17)
    return at, values.get(field, blank(field))


def _of_switch(switch: int, seconds: int) -> dict[int, Value]:
    return {
        701: 780 + switch,
        702: 41,
        703: 1,
        704: 12,
        705: 60 + switch,
        706: 9,
        707: 14,
        858: 35 + switch,
        859: 105,
        860: 110,
        863: switch,
        864: 0,
        861: (9000 + switch) * seconds,
        862: (8000 + switch) * seconds,
        866: 0,
        867: 5 + switch,
        868: 0,
        869: 0,
        # NSCQ's UUID comes as its raw bytes.
        878: "\x12\x7f\xa4",
    }


def _of_link(switch: int, port: int, seconds: int) -> dict[int, Value]:
    return {
        **dict.fromkeys(range(784, 825), 0),
        780: (500 + port) * seconds,
        781: (400 + port) * seconds,
        784: 100 * switch + port,
        865: port,
        871: 1,
        872: 0,
        873: 0x18,
        874: 0,
        875: 0,
        876: port % 18,
        877: f"0x{switch << 8 | port:016x}",
    }
