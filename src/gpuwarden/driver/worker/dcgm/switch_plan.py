"""Lists an engine's switches and links, and works out which fields each can be asked for.

DCGM reads switches through one of two libraries, its backends: NSCQ up to Hopper, NVSDM after.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from gpuwarden.driver.protocol import SwitchConfig
from gpuwarden.driver.worker.dcgm import abi
from gpuwarden.driver.worker.dcgm.engine import Engine, Entity
from gpuwarden.driver.worker.library import parse_version

NSCQ, NVSDM = "NSCQ", "NVSDM"
PHYSICAL_ID, LINK_STATUS, UUID, NAME, FIRMWARE = 863, 870, 878, 898, 1524
_SWITCH_BYTES, _LINK_BYTES = (1695, 1696), (1655, 1656)
OF_SWITCHES = frozenset(
    {*range(701, 708), *range(856, 865), *range(866, 870), UUID, NAME, FIRMWARE, *_SWITCH_BYTES}
)
OF_LINKS = frozenset({*range(780, 825), 865, *range(870, 879), *_LINK_BYTES})
# These carry the time of the error, and so are as fresh as their switch's physical id.
LAST_ERRORS = frozenset({782, 783, 856, 857})

# By the release that brought them. Any other field makes DCGM discard all that it has just read
# with NVSDM, for its other clients too.
_OF_NVSDM = {
    (4,): {701, 705, 780, 781, 858, 861, 862},
    (4, 2, 3): {UUID},
    (4, 6): {784, 785, *range(863, 878), FIRMWARE},
    (4, 7): {NAME, *_SWITCH_BYTES, *_LINK_BYTES},
}
# NVSDM has to ask the port for these. A failure discards as much, so only an active one is asked.
_PORT_COUNTERS = (*range(780, 786), *_LINK_BYTES)
_NOT_ACTIVE = "the link is not active; if it should be, see Fabric Manager's log"
_NO_BYTES = "this DCGM does not count bytes; install DCGM 4.7, or use the throughput fields"
_UNNAMED_LINKS = "this DCGM does not tell the links of its switches apart; install DCGM 4.6"
# Before this release, NVSDM's links are numbered in a way that does not tell their switch.
_NAMES_NVSDM_LINKS = (4, 6)
# The bits of a link's id that hold its number, by release. From 4.0 to 4.2, none are left for
# its switch, so that the links of all switches have the same ids.
_LINK_BITS = {(0,): 8, (4,): 0, (4, 3): 16}


class SwitchPlan(NamedTuple):
    """What to read of a switch, or of one of its links."""

    switch: int
    link: int | None
    entity: Entity
    served: tuple[int, ...]
    # These too are watched, to tell whether the others can be read or trusted.
    extra: tuple[int, ...]
    # Why the other chosen fields are not read: the cause and the remedy.
    lacking: dict[int, str]

    @property
    def watched(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys((*self.served, *self.extra)))

    @property
    def title(self) -> str:
        return f"switch {self.switch}" + ("" if self.link is None else f" link {self.link}")

    @property
    def labels(self) -> tuple[tuple[str, str], ...]:
        switch = ("nvswitch", f"nvswitch{self.switch}")
        return (switch,) if self.link is None else (("nvlink", str(self.link)), switch)


class SwitchDirectory:
    """Knows one engine's switches. Its methods raise as those of the engine do."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._release = engine, parse_version(engine.version)
        # Empty if a library of DCGM 3 cannot ask an engine that may have either.
        self.backend = engine.switch_backend() if self._release >= (4,) else NSCQ
        self._bits = [bits for first, bits in _LINK_BITS.items() if self._release >= first][-1]
        # A link that is turned off looks like a port without a cable, so each is remembered.
        self._wired: set[tuple[int, int]] = set()

    @property
    def names_links(self) -> bool:
        """Whether a link's id says which link of which switch it is."""
        return self._release >= _NAMES_NVSDM_LINKS if self.backend == NVSDM else self._bits > 0

    def offers(self, field: int) -> bool:
        if self.backend == NVSDM:
            is_read = any(field in e for first, e in _OF_NVSDM.items() if self._release >= first)
        else:
            is_read = field not in (NAME, FIRMWARE)
        return is_read and self._engine.has_field(field)

    def switches(self) -> list[int]:
        return sorted(self._engine.entities(abi.SWITCH))

    def links(self) -> dict[tuple[int, int], Entity]:
        """List the links, by their switch and number. Call it only if `names_links`."""
        if self.backend == NVSDM:
            # Its table of link states counts ports in another way than its ids do.
            ids = (each for each in self._engine.entities(abi.LINK) if each & 0xFF == abi.SWITCH)
            found = {(each >> 24, each >> 8 & 0xFFFF) for each in ids}
        else:
            states = self._engine.switch_link_states().items()
            self._wired |= {key for key, state in states if state in (abi.LINK_DOWN, abi.LINK_UP)}
            found = self._wired
        return {
            (switch, link): (abi.LINK, abi.SWITCH | link << 8 | switch << (8 + self._bits))
            for switch, link in sorted(found)
        }


def plan_reads(
    directory: SwitchDirectory,
    switches: Collection[int],
    config: SwitchConfig,
    active: Collection[Entity],
) -> Iterator[SwitchPlan]:
    """Plan the switches first, and then their links. `active` has NVSDM's active links."""
    selector, is_nvsdm = config.selector, directory.backend == NVSDM
    missing = f"this DCGM does not have it with {directory.backend}; leave the field out"
    lacking = {
        field: _NO_BYTES if field in _SWITCH_BYTES + _LINK_BYTES else missing
        for field in config.periods
        if not directory.offers(field)
    }
    of_links = [e for e in config.periods if e in OF_LINKS and selector.parts != frozenset()]
    has_errors = any(each in LAST_ERRORS and each not in lacking for each in config.periods)

    def split(fields: list[int], why: dict[int, str]) -> tuple[tuple[int, ...], dict[int, str]]:
        return tuple(e for e in fields if e not in why), {e: why[e] for e in fields if e in why}

    for switch in switches:
        own = [e for e in config.periods if e in OF_SWITCHES and selector.has_whole(switch)]
        served, why = split(own, lacking)
        if not directory.names_links:
            why |= {each: _UNNAMED_LINKS for each in of_links if each not in OF_SWITCHES}
        extra = (PHYSICAL_ID,) if has_errors else ()
        yield SwitchPlan(switch, None, (abi.SWITCH, switch), served, extra, why)
    links = directory.links() if of_links and directory.names_links else {}
    for (switch, link), entity in links.items():
        if switch in switches and selector.has_part(switch, link):
            is_idle = is_nvsdm and entity not in active
            idle = dict.fromkeys(_PORT_COUNTERS if is_idle else (), _NOT_ACTIVE)
            served, why = split(of_links, idle | lacking)
            yield SwitchPlan(switch, link, entity, served, (LINK_STATUS,) if is_nvsdm else (), why)
