"""One GPU in one scrape, beside the states that this may show."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from soak import promises
from soak.allowance import Allowance
from soak.page import BrokenPromiseError, Samples
from soak.truth import Device, Gpu, GpuState, Place

MEMORY_BYTES, UP = "gpuwarden_device_memory_used_bytes", "gpuwarden_device_up"


class Shown(NamedTuple):
    """A GPU or slice on the page."""

    gi: int | None
    place: Place
    profile: str | None
    samples: Samples

    def within(self, states: Sequence[GpuState]) -> list[Device]:
        """What it was in each of the states that have it."""
        return [
            device
            for state in states
            if (device := state.devices.get(self.place))
            and device.profile == self.profile
            and (device.gi == self.gi or state.is_in_repair)
        ]


class View:
    def __init__(
        self, gpu: Gpu, samples: Mapping[int | None, Samples], allowance: Allowance
    ) -> None:
        self.gpu, self.allowance = gpu, allowance
        self.delay = allowance.value_delay(gpu)
        self.oldest = allowance.ago(self.delay)
        self.shown = {gi: _identify(gpu, gi, each) for gi, each in samples.items()}
        if None not in self.shown:
            raise BrokenPromiseError(f"GPU {gpu.index} is not on the page")
        self.board = self.shown[None].samples
        self.is_up = self.board.value(UP) == 1
        # All that were true within the delay, and those of them that could be read.
        self.states = self.since(self.oldest)
        self.readable = [each for each in self.states if not each.fault]

    def since(self, moment: float) -> list[GpuState]:
        return self.gpu.states.during(moment, self.allowance.received)

    def window_start(self) -> float:
        """The earliest that a profiling window may begin."""
        return self.oldest - promises.LONGEST_WINDOW

    def lasting(self, delay: float) -> Iterator[tuple[list[Device], Samples]]:
        """Each device that could be read for that long: its states, and its series if any."""
        if not self.allowance.is_readable(self.gpu, delay):
            return
        states = self.since(self.allowance.ago(max(delay, self.delay)))
        for place, device in states[0].devices.items():
            life = [e.devices[place] for e in states if place in e.devices and not e.is_in_repair]
            if len(life) == len(states) and life[-1].serial == device.serial:
                yield life, self.shown[device.gi].samples if device.gi in self.shown else Samples()


def _identify(gpu: Gpu, gi: int | None, samples: Samples) -> Shown:
    info = samples.find("gpuwarden_device_info")
    everything = [each for family in samples.values() for each in family]
    if info is None or any(each.series.labels.get("UUID") != gpu.uuid for each in everything):
        raise BrokenPromiseError(f"GPU {gpu.index} has series of an unknown device", samples)
    labels = info.series.labels
    place = None if gi is None else int(labels["placement_start"])
    return Shown(gi, place, labels.get("profile"), samples)
