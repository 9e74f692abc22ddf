"""One GPU in one scrape, beside the true states that the scrape may show."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from soak import limits
from soak.delays import KUBELET, Delays
from soak.page import CheckError, Samples
from soak.truth import Device, Fault, Gpu, GpuState, Place

MEMORY_BYTES, UP = "gpuwarden_device_memory_used_bytes", "gpuwarden_device_up"
READ_AT = "gpuwarden_device_read_timestamp_seconds"


class Shown(NamedTuple):
    """A GPU or slice on the page."""

    gi: int | None
    place: Place
    profile: str | None
    samples: Samples

    def within(self, states: Sequence[GpuState]) -> list[Device]:
        """Return this device as it was in each of the states that have it."""
        return [
            device
            for state in states
            if (device := state.devices.get(self.place))
            and device.profile == self.profile
            and (device.gi == self.gi or state.is_in_repair)
        ]


class View:
    def __init__(self, gpu: Gpu, samples: Mapping[int | None, Samples], delays: Delays) -> None:
        self.gpu, self.delays = gpu, delays
        # Those that keep the agent from learning of the GPU's owners.
        self.owner_faults = (*KUBELET, Fault.NO_CONTROLLER) if gpu.is_slurms else KUBELET
        self.delay = delays.value_delay(gpu)
        self.oldest = delays.ago(self.delay)
        self.shown = {gi: _identify(gpu, gi, each) for gi, each in samples.items()}
        if None not in self.shown:
            raise CheckError(f"GPU {gpu.index} is not on the page")
        self.gpu_samples = self.shown[None].samples
        self.is_up = self.gpu_samples.value(UP) == 1
        # All that were true within the delay, and those of them that could be read.
        self.states = self.since(self.oldest)
        self.readable = [each for each in self.states if not (each.fault or each.is_stalled)]

    def since(self, moment: float) -> list[GpuState]:
        return self.gpu.states.during(moment, self.delays.received)

    def window_start(self) -> float:
        """The earliest that a profiling window may begin."""
        delay = self.delay + (0 if self.gpu.model.gpm else limits.DCGM_SAMPLE)
        return self.delays.ago(delay) - limits.MAX_WINDOW

    def lasting(self, delay: float) -> Iterator[tuple[list[Device], Samples]]:
        """Each device that could be read for that long: its states, and its series if any."""
        if not self.delays.is_readable(self.gpu, delay):
            return
        states = self.since(self.delays.ago(max(delay, self.delay)))
        for place, device in states[0].devices.items():
            history = [
                e.devices[place] for e in states if place in e.devices and not e.is_in_repair
            ]
            if len(history) == len(states) and history[-1].serial == device.serial:
                yield (
                    history,
                    self.shown[device.gi].samples if device.gi in self.shown else Samples(),
                )


def _identify(gpu: Gpu, gi: int | None, samples: Samples) -> Shown:
    info = samples.find("gpuwarden_device_info")
    everything = [each for family in samples.values() for each in family]
    if info is None or any(each.series.labels.get("UUID") != gpu.uuid for each in everything):
        raise CheckError(f"GPU {gpu.index} has series of an unknown device", samples)
    labels = info.series.labels
    place = None if gi is None else int(labels["placement_start"])
    return Shown(gi, place, labels.get("profile"), samples)
