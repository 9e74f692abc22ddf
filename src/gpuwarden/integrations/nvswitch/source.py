"""Supervises the worker that reads the switches from DCGM."""

import asyncio
import contextlib
import math
from collections.abc import Mapping
from functools import partial

from msgspec.structs import replace

from gpuwarden.base.backoff import Backoff
from gpuwarden.base.threads import SerialIO
from gpuwarden.base.timeouts import wait_event
from gpuwarden.driver.dcgm_source import DcgmSupervisor
from gpuwarden.driver.protocol import ReadConfig, SwitchConfig
from gpuwarden.driver.supervisor import STABLE_AFTER, Supervisor, WorkerEnd, first_of
from gpuwarden.host import pci
from gpuwarden.integrations import EntityContext
from gpuwarden.model.entities import EntityReadings, EntitySelector
from gpuwarden.model.sample import Message, Outage, Sample
from gpuwarden.model.selector import Selector

_PCI_TIMEOUT = 2.0
# Each start of an embedded engine opens every GPU, so it is tried less and less often.
_LONGEST_PAUSE, _LONGEST_EMBEDDED_PAUSE, _LONGEST_PAUSE_WITHOUT_SWITCHES = 4.0, 60.0, 600.0
_NO_DCGM = (
    "only DCGM reads switches, and its library is not found; install DCGM 3 or 4, or give "
    "--dcgm on if it is in another folder"
)
_DCGM_OFF = "--dcgm is off, and only DCGM reads switches; leave that option out"


class SwitchSource(Supervisor):
    """Implements `EntitySource`. It has a worker only while fields are chosen."""

    name, drop_reasons = "nvswitch", ()
    slow_start = DcgmSupervisor.slow_start

    def __init__(self, selector: EntitySelector, context: EntityContext) -> None:
        config = SwitchConfig(ReadConfig(1.0, Selector()), context.dcgm_engine, selector, {})
        super().__init__(context.launcher, config, self._take)
        self._context = context
        self._is_wanted = False
        self._chosen = asyncio.Event()
        self._io = SerialIO(_PCI_TIMEOUT)
        # Whether the PCI bus or DCGM has shown one. From Blackwell on, they are not on that bus.
        self._has_switches = False
        # Nothing shows a switch, so the counters may be meant for other nodes.
        self._is_declined = False
        self._first_values_at = math.inf
        self._backoff = Backoff(1.0, _LONGEST_PAUSE_WITHOUT_SWITCHES)

    @property
    def supervisor(self) -> Supervisor:
        return self

    def choose(self, periods: Mapping[int, float]) -> None:
        self._is_wanted = bool(periods)
        reading = replace(self.config.reading, interval=min(periods.values(), default=1.0))
        self.reconfigure(reading=reading, periods=dict(periods))
        self._chosen.set()

    async def _run_worker(self) -> WorkerEnd:
        self._chosen.clear()
        self._is_declined, self._first_values_at = False, math.inf
        context = self._context
        if not self._is_wanted:
            return WorkerEnd.NO_DRIVER
        if context.dcgm == "off":
            context.deliver(EntityReadings(problem=_DCGM_OFF, is_declined=True))
            return WorkerEnd.NO_DRIVER
        if not self._has_switches:
            with contextlib.suppress(OSError):
                drivers = await self._io.run(partial(pci.switch_drivers, context.root))
                self._has_switches = bool(drivers)
        if not (context.dcgm == "on" or context.dcgm_engine or context.launcher.finds_dcgm()):
            self._take(Outage(_NO_DCGM, lists_no_switch=True))
            return WorkerEnd.NO_DRIVER
        if self._release_wanted.is_set():
            return WorkerEnd.RELEASED
        return await super()._run_worker()

    async def _wait_to_retry(self, pause: float) -> None:
        if self._context.clock() - self._first_values_at > STABLE_AFTER:
            self._backoff.reset()
        if not self._is_wanted or self._context.dcgm == "off":
            pause = math.inf
        elif self.has_given_up:  # else the last values still count, and must be replaced at once
            longest = _LONGEST_PAUSE if self._context.dcgm_engine else _LONGEST_EMBEDDED_PAUSE
            pause = min(self._backoff.next(), math.inf if self._is_declined else longest)
        await first_of(wait_event(pause, self._release_wanted), wait_event(pause, self._chosen))

    def _take(self, message: Message) -> None:
        if isinstance(message, Sample):
            assert message.entities
            self._has_switches = True
            self._first_values_at = min(self._first_values_at, self._context.clock())
            self._context.deliver(message.entities)
        elif isinstance(message, Outage):
            self._is_declined = message.lists_no_switch and not self._has_switches
            # A repair closes the driver on purpose, which should page nobody.
            is_declined = message.is_release or self._is_declined
            is_starting = message.reason == self.slow_start
            self._context.deliver(
                EntityReadings(
                    problem=message.reason, is_declined=is_declined, is_warming_up=is_starting
                )
            )
