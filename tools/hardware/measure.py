"""Watches the agent and nvidia-smi side by side, idle or under a load."""

import time
from collections.abc import Callable
from typing import NamedTuple

from hardware.agent import Agent
from hardware.load import Load
from hardware.page import Page
from hardware.smi import Comparison, NvidiaSmi, Reading, compare

ACTIVITY = "DCGM_FI_PROF_GR_ENGINE_ACTIVE"
UTILISATION = "DCGM_FI_DEV_GPU_UTIL"
_BUSY = 0.1


class Round(NamedTuple):
    """One page of the agent, compared with nvidia-smi."""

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
    """Take `count` rounds. Stop early, after at least one, when `goes_on` turns false."""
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
    """Start the load, wait until a GPU is busy, measure, and end the load."""
    with Load(command) as load:
        page, deadline = agent.next_page(None), time.monotonic() + warm_up
        while not _is_busy(page) and load.status is None and time.monotonic() < deadline:
            page = agent.next_page(page)
        # The first window under load began before it.
        agent.next_page(page)
        measurement = measure("load", agent, smi, count, lambda: load.status is None)
        if load.status is not None and (load.status or len(measurement.rounds) < count):
            measurement.problems.append(
                f"the load ended early, with status {load.status}; "
                "give one that runs until it is stopped"
            )
    if load.survivors:
        pids = " ".join(map(str, load.survivors))
        measurement.problems.append(f"the load could not be ended; end these processes: {pids}")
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
