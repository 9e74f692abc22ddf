"""Watches the agent and nvidia-smi side by side, idle or under a load."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from hardware.agent import Agent
from hardware.page import Page
from hardware.smi import Comparison, NvidiaSmi, Reading, compare

ACTIVITY = "DCGM_FI_PROF_GR_ENGINE_ACTIVE"
UTILISATION = "DCGM_FI_DEV_GPU_UTIL"
_BUSY = 0.1


class Round(NamedTuple):
    page: Page
    # From before and after the page.
    readings: list[Reading]
    comparisons: list[Comparison]


class Measurement(NamedTuple):
    name: str
    rounds: list[Round]
    device_files: dict[str, list[str]]
    problems: list[str]

    @property
    def ended(self) -> float:
        return max(self.rounds[-1].page.read_times)

    @property
    def best(self) -> Round:
        """The latest of the rounds with the fewest disagreements."""
        return min(reversed(self.rounds), key=lambda e: sum(not c.agrees for c in e.comparisons))


def measure(
    name: str,
    agent: Agent,
    smi: NvidiaSmi | None,
    count: int,
    goes_on: Callable[[], bool] = lambda: True,
) -> Measurement:
    """Takes `count` rounds. It stops early, after at least one, when `goes_on` turns false."""
    rounds: list[Round] = []
    readings = [smi.read()] if smi else []
    while len(rounds) < count:
        page = _page_read_after(agent, time.time())
        readings = [readings[-1], smi.read()] if smi else []
        if rounds and not goes_on():
            break
        rounds.append(Round(page, readings, list(compare(page, readings))))
    return Measurement(name, rounds, agent.device_files(), [])


def measure_under_load(
    command: str, agent: Agent, smi: NvidiaSmi | None, count: int, warm_up: float
) -> Measurement:
    with _running(command) as load:
        page, deadline = agent.next_page(None), time.monotonic() + warm_up
        while not _is_busy(page) and load.poll() is None and time.monotonic() < deadline:
            page = agent.next_page(page)
        # The first window under load began before it.
        agent.next_page(page)
        measurement = measure("load", agent, smi, count, lambda: load.poll() is None)
        if load.poll() is not None and (load.returncode or len(measurement.rounds) < count):
            measurement.problems.append(
                f"the load ended early, with status {load.returncode}; "
                "give one that runs until it is stopped"
            )
    if not any(_is_busy(each.page) for each in measurement.rounds):
        measurement.problems.append("no GPU was seen working under the load")
    return measurement


def _page_read_after(agent: Agent, moment: float) -> Page:
    page = agent.next_page(None)
    while min(page.read_times) <= moment:
        page = agent.next_page(page)
    return page


def _is_busy(page: Page) -> bool:
    ratios = [each.value for each in page.find(ACTIVITY)]
    return max([0, *ratios, *(each.value / 100 for each in page.find(UTILISATION))]) >= _BUSY


@contextlib.contextmanager
def _running(command: str) -> Iterator[subprocess.Popen[bytes]]:
    """Runs a shell command, and then ends it together with its children."""
    environ = dict(os.environ)
    if "HARDWARE_LOAD_PYTHONPATH" in environ:  # our wheels must not shadow the load's packages
        environ["PYTHONPATH"] = environ.pop("HARDWARE_LOAD_PYTHONPATH")
    load = subprocess.Popen(
        command, shell=True, env=environ, stdin=subprocess.DEVNULL, start_new_session=True
    )
    try:
        yield load
    finally:
        for number in (signal.SIGTERM, signal.SIGKILL):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(load.pid, number)
            with contextlib.suppress(subprocess.TimeoutExpired):
                load.wait(5)
