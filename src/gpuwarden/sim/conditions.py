"""The lasting faults of a GPU: what each needs of the model, and what ends it."""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

from gpuwarden.sim.models import Model


class Remedy(IntEnum):
    """What ends a fault. Each also ends all that a weaker one does."""

    RESET = 1
    REBOOT = 2
    # `sim fault GPU none`, which stands for a technician.
    REPAIR = 3


class Need(NamedTuple):
    feature: str
    is_met: Callable[[Model], object]


_SENSORS = Need("sensors", lambda model: not model.guest)
_ECC = Need("ECC", lambda model: model.ecc)
_ROWS = Need("row remapping", lambda model: model.remaps_rows)
_PAGES = Need("page retirement", lambda model: model.retires_pages)
_LINKS = Need("NVLink", lambda model: model.nvlinks)
_LINKS_5 = Need("NVLink 5", lambda model: model.nvlinks and model.capability >= (10, 0))


class Condition(NamedTuple):
    remedy: Remedy
    need: Need | None = None
    # The highest N of `NAME=N`. With 0 the fault takes no number.
    highest: int = 0
    # N where none is given. With None, one must be given.
    default: float | None = 1


FABRIC_STATES = ("not-started", "in-progress", "failed", "unhealthy", "degraded")
CONDITIONS = {
    "power-brake": Condition(Remedy.REPAIR, _SENSORS),
    "hw-slowdown": Condition(Remedy.REPAIR, _SENSORS),
    "hw-thermal": Condition(Remedy.REPAIR, _SENSORS),
    "sw-thermal": Condition(Remedy.REPAIR, _SENSORS),
    "power-cap": Condition(Remedy.REPAIR, _SENSORS),
    **{f"fabric={each}": Condition(Remedy.REBOOT) for each in FABRIC_STATES},
    "nvlink-down": Condition(Remedy.RESET, _LINKS, highest=18),
    "nvlink-errors": Condition(Remedy.REPAIR, _LINKS_5),
    "no-bridge": Condition(Remedy.REPAIR, _LINKS),
    "resetting": Condition(Remedy.RESET, _LINKS),
    "pcie-width": Condition(Remedy.REPAIR, _SENSORS, highest=16, default=None),
    "pcie-idle": Condition(Remedy.REPAIR, _SENSORS),
    "pcie-replays": Condition(Remedy.REPAIR, _SENSORS, highest=10**6, default=100),
    "sram": Condition(Remedy.REPAIR, _ROWS),
    "unrepairable": Condition(Remedy.REPAIR, _ROWS),
    "retired-pages": Condition(Remedy.REPAIR, _PAGES, highest=1000, default=None),
    "retired-pages-uncorrectable": Condition(Remedy.REPAIR, _PAGES, highest=1000, default=None),
    "remaps": Condition(Remedy.REPAIR, _ROWS, highest=10_000, default=None),
    "ecc-storm": Condition(Remedy.REPAIR, _ECC, highest=10**6, default=5000),
    "gsp-timeout": Condition(Remedy.RESET, highest=600, default=6),
    "fallen-off": Condition(Remedy.REBOOT),
    "missing": Condition(Remedy.REBOOT),
    "init-failed": Condition(Remedy.REBOOT),
    "off-bus": Condition(Remedy.REBOOT),
    "removed": Condition(Remedy.REPAIR),
    "vfio": Condition(Remedy.REPAIR),
    "virtual-function": Condition(Remedy.REPAIR),
}
# With one of these, the kernel driver does not have the GPU.
UNBOUND = frozenset({"off-bus", "removed", "vfio"})
# With one of these, NVML does not list it.
UNLISTED = UNBOUND | {"missing", "init-failed"}
