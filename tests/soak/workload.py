"""Events that are over at once. Each returns what it did, or None if it is impossible now."""

import itertools
import time
from collections.abc import Callable
from dataclasses import replace
from random import Random
from typing import Any

from gpuwarden.sim import kubelet
from gpuwarden.sim.models import MigProfile
from soak.node import Node
from soak.truth import Device, Gpu, Holding, Load, Place, Pod

# Slices have codes of their own, since their counts can pass to their GPU.
GPU_XIDS, SLICE_XIDS = (13, 31, 43), (45, 68)
_MIN_PARTITIONED = 4
_FIRST_PID = 4_000_000


class Workload:
    def __init__(self, node: Node, random: Random) -> None:
        self._node, self._machine, self._random = node, node.machine, random
        self._serials = itertools.count(1)
        # False while there is no kubelet to start a pod.
        self.has_kubelet = True
        # False during a reset, which stops if a job starts despite its drain.
        self.starts_jobs = True

    def pod_start(self, gpu: Gpu) -> str | None:
        free = self._places(gpu, lambda device: len(device.pods) < gpu.most_owners)
        if not self._admits(gpu):
            return None
        if free:
            return self._start(gpu, self._random.choice(free))
        spot = self._free_spot(gpu)
        return spot and self._start(gpu, self._add_slice(gpu, *spot, is_dynamic=True))

    def pod_end(self, gpu: Gpu) -> str | None:
        held = self._any_pod(gpu)
        return held and self._end(gpu, *held)

    def pod_swap(self, gpu: Gpu) -> str | None:
        """Replace a pod. Under DRA its slice is made again, which NVML does not show."""
        if not (self._admits(gpu) and (held := self._any_pod(gpu))):
            return None
        place, pod = held
        device = gpu.devices[place]
        ended = self._end(gpu, place, pod)
        if device.is_dynamic and place is not None:
            self._add_slice(gpu, _profile(gpu, device), place, is_dynamic=True)
        return f"{ended}, {self._start(gpu, place)}"

    def load_change(self, gpu: Gpu) -> str | None:
        held = self._any_pod(gpu)
        return held and self._load(gpu, *held, time.monotonic())

    def slice_add(self, gpu: Gpu) -> str | None:
        spot = self._free_spot(gpu)
        return spot and f"{spot[0].name} at {self._add_slice(gpu, *spot, is_dynamic=False)}"

    def slice_remove(self, gpu: Gpu) -> str | None:
        idle = [each for each in self._places(gpu, lambda e: not e.pods) if each is not None]
        if not idle:
            return None
        self._remove_slice(gpu, place := self._random.choice(idle))
        return f"at {place}"

    def mig_switch(self, gpu: Gpu) -> str | None:
        on = None in gpu.devices
        partitioned = self._node.truth.partitioned
        if gpu.is_slurms or not gpu.model.profiles or (not on and partitioned < _MIN_PARTITIONED):
            return None
        self.drain(gpu)
        for place in [each for each in gpu.devices if each is not None]:
            self._remove_slice(gpu, place)
        began = time.monotonic()
        self._machine.set_mig(str(gpu.index), on)
        gpu.note_device(began, None, None if on else Device(next(self._serials), {}))
        return "on" if on else "off"

    def xid(self, gpu: Gpu) -> str:
        place = self._random.choice([None, self._random.choice([*gpu.devices] or [None])])
        code = self._random.choice(GPU_XIDS if place is None else SLICE_XIDS)
        return self.raise_xid(gpu, place, code)

    def xid_storm(self, gpu: Gpu) -> str:
        return self.raise_xid(gpu, None, self._random.choice(GPU_XIDS), times=30)

    def drain(self, gpu: Gpu) -> None:
        while held := self._any_pod(gpu):
            self._end(gpu, *held)

    def adopt_layout(self, gpu: Gpu) -> None:
        """Record the layout after a reset, whose slices are new and may have other ids."""
        remade = {
            start: self._new_slice(each, is_dynamic=False)
            for start, each in self._slices(gpu).items()
        }
        whole = {None: Device(next(self._serials), {})} if None in gpu.devices else {}
        gpu.note(time.monotonic(), devices=remade | whole, is_in_repair=False)

    def raise_xid(self, gpu: Gpu, place: Place, code: int, times: int = 1) -> str:
        began = time.monotonic()
        self._machine.fault(_name(gpu, place), f"xid={code}*{times}")
        self.count_xid(gpu, place, code, began, times)
        return f"{code} on {_name(gpu, place)}, {times} times"

    def count_xid(self, gpu: Gpu, place: Place, code: int, began: float, times: int = 1) -> None:
        device = None if place is None else gpu.devices[place]
        gi, serial = (device.gi, device.serial) if device else (None, None)
        counts = gpu.xids[serial, code]
        counts.add(counts.now + times, began)
        gpu.xids_by_id[gi, code] += times
        if place is None:
            gpu.last_xid.add(code, began)

    def _admits(self, gpu: Gpu) -> bool:
        """Whether a new owner can come. Neither scheduler heeds the quarantine."""
        return self.starts_jobs if gpu.is_slurms else self.has_kubelet

    def _start(self, gpu: Gpu, place: Place) -> str:
        began, serial, device = time.monotonic(), next(self._serials), gpu.devices[place]
        if gpu.is_slurms:
            name, listed = str(serial), b""
            self._node.slurm.start(name, gpu)
            self._node.truth.last_job_start = time.monotonic()
        else:
            name = f"pod-{serial}"
            listed = kubelet.pod("soak", name, main=self._allocation(gpu, place, name, serial))
        self._node.truth.holdings[name] = Holding(gpu, gpu.size_of(device.profile), place, began)
        return self._load(gpu, place, Pod(name, _FIRST_PID + serial, listed), began)

    def _allocation(self, gpu: Gpu, place: Place, pod: str, serial: int) -> bytes:
        def by_dra(name: str) -> bytes:
            return kubelet.dra_claim("soak", pod, ("gpu.nvidia.com", "node", name))

        def by_plugin(name: str) -> bytes:
            return kubelet.plugin_devices("nvidia.com/gpu", name)

        if not gpu.model.profiles:
            return by_plugin(f"{gpu.uuid}::{serial}")
        if place is None:
            ways = by_plugin(gpu.uuid), by_plugin(f"nvidia{gpu.minor}"), by_dra(f"gpu-{gpu.minor}")
            return self._random.choice(ways)
        if not gpu.devices[place].is_dynamic:
            return by_plugin(gpu.devices[place].uuid)
        profile = _profile(gpu, gpu.devices[place])
        return by_dra(f"gpu-{gpu.minor}-mig-{profile.name.replace('.', '')}-{profile.id}-{place}")

    def _load(self, gpu: Gpu, place: Place, pod: Pod, began: float) -> str:
        device, serial = gpu.devices[place], next(self._serials)
        load = Load(self._random.randint(5, 100) / 100, (1 + serial % 4000) * 2**20 + serial)
        self._machine.load(_name(gpu, place), load.ratio, pod.pid, load.memory)
        holding = self._node.truth.holdings[pod.name]
        holding.loads[began] = load
        holding.change_seconds += time.monotonic() - began
        gpu.note_device(began, place, replace(device, pods={**device.pods, pod: load}))
        return f"{pod.name} has {load} on {_name(gpu, place)} (id {device.gi})"

    def _end(self, gpu: Gpu, place: Place, pod: Pod) -> str:
        began, device = time.monotonic(), gpu.devices[place]
        self._machine.load(_name(gpu, place), 0, pod.pid)
        holding = self._node.truth.holdings[pod.name]
        holding.ended = time.monotonic()
        holding.change_seconds += holding.ended - began
        if gpu.is_slurms:
            self._node.slurm.end(pod.name, gpu)
        others = {each: load for each, load in device.pods.items() if each != pod}
        gpu.note_device(began, place, replace(device, pods=others))
        if device.is_dynamic and place is not None:
            self._remove_slice(gpu, place)
        return f"{pod.name} leaves {_name(gpu, place)}"

    def _add_slice(self, gpu: Gpu, profile: MigProfile, start: int, *, is_dynamic: bool) -> int:
        began = time.monotonic()
        self._machine.add_slice(str(gpu.index), profile.name, start)
        made = self._new_slice(self._slices(gpu)[start], is_dynamic=is_dynamic)
        gpu.note_device(began, start, made)
        return start

    def _new_slice(self, found: dict[str, Any], *, is_dynamic: bool) -> Device:
        serial = next(self._serials)
        return Device(serial, {}, found["gi"], found["profile"], is_dynamic, found["uuid"])

    def _remove_slice(self, gpu: Gpu, start: int) -> None:
        began = time.monotonic()
        self._machine.remove_slice(str(gpu.index), start)
        gpu.note_device(began, start, None)

    def _free_spot(self, gpu: Gpu) -> tuple[MigProfile, int] | None:
        if None in gpu.devices:
            return None
        taken = {
            place + step
            for place, device in gpu.devices.items()
            if place is not None
            for step in range(_profile(gpu, device).size)
        }
        spots = [
            (profile, start)
            for profile in gpu.model.profiles
            for start in profile.starts
            if "+" not in profile.name and taken.isdisjoint(range(start, start + profile.size))
        ]
        return self._random.choice(spots) if spots else None

    def _places(self, gpu: Gpu, suits: Callable[[Device], bool]) -> list[Place]:
        return [place for place, device in gpu.devices.items() if suits(device)]

    def _any_pod(self, gpu: Gpu) -> tuple[Place, Pod] | None:
        held = [(place, pod) for place, device in gpu.devices.items() for pod in device.pods]
        return self._random.choice(held) if held else None

    def _slices(self, gpu: Gpu) -> dict[int, dict[str, Any]]:
        return {e["start"]: e for e in self._machine.describe()["gpus"][gpu.index]["slices"]}


def _name(gpu: Gpu, place: Place) -> str:
    return str(gpu.index) if place is None else f"{gpu.index}:{place}"


def _profile(gpu: Gpu, device: Device) -> MigProfile:
    return next(each for each in gpu.model.profiles if each.name == device.profile)
