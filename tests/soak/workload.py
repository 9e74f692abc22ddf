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
from soak.truth import Device, Gpu, Load, Place, Pod

# Slices have codes of their own, since their counts can pass to their GPU.
GPU_XIDS, SLICE_XIDS, FATAL_XID = (13, 31, 43), (45, 68), 62
_MAX_OWNERS = 3
_MIN_PARTITIONED = 4
_FIRST_PID = 4_000_000


class Workload:
    def __init__(self, node: Node, random: Random) -> None:
        self._node, self._machine, self._random = node, node.machine, random
        self._serials = itertools.count(1)
        # False while there is no kubelet to start a pod.
        self.admits = True

    def pod_start(self, gpu: Gpu) -> str | None:
        room = 1 if gpu.model.profiles else _MAX_OWNERS
        free = self._places(gpu, lambda device: len(device.pods) < room)
        if not self.admits:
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
        if not (self.admits and (held := self._any_pod(gpu))):
            return None
        place, pod = held
        device = gpu.devices[place]
        ended = self._end(gpu, place, pod)
        if device.is_dynamic and place is not None:
            self._add_slice(gpu, _profile(gpu, device), place, is_dynamic=True)
        return f"{ended}, {self._start(gpu, place)}"

    def load_change(self, gpu: Gpu) -> str | None:
        held = self._any_pod(gpu)
        return held and self._load(gpu, *held)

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
        if not gpu.model.profiles or (not on and partitioned < _MIN_PARTITIONED):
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
        return self._raise(gpu, place, code)

    def xid_storm(self, gpu: Gpu) -> str:
        return self._raise(gpu, None, self._random.choice(GPU_XIDS), times=30)

    def fatal_xid(self, gpu: Gpu) -> str:
        began, done = time.monotonic(), self._raise(gpu, None, FATAL_XID)
        gpu.note(began, is_unhealthy=True)
        return done

    def drain(self, gpu: Gpu) -> None:
        while held := self._any_pod(gpu):
            self._end(gpu, *held)

    def adopt_layout(self, gpu: Gpu) -> None:
        """Record the layout after a reset, whose slices are new and may have other ids."""
        remade = {
            start: Device(next(self._serials), {}, each["gi"], each["profile"])
            for start, each in self._slices(gpu).items()
        }
        whole = {None: Device(next(self._serials), {})} if None in gpu.devices else {}
        gpu.note(time.monotonic(), devices=remade | whole, is_in_repair=False)

    def _raise(self, gpu: Gpu, place: Place, code: int, times: int = 1) -> str:
        began, device = time.monotonic(), None if place is None else gpu.devices[place]
        gi, serial = (device.gi, device.serial) if device else (None, None)
        counts = gpu.xids[serial, code]
        self._machine.fault(_name(gpu, place), f"xid={code}*{times}")
        for _ in range(times):
            self._node.log_xid(gpu, gi, code)
        counts.add(counts.now + times, began)
        gpu.xids_by_id[gi, code] += times
        if place is None:
            gpu.last_xid.add(code, began)
        return f"{code} on {_name(gpu, place)} (id {gi}), {times} times"

    def _start(self, gpu: Gpu, place: Place) -> str:
        serial = next(self._serials)
        name = f"pod-{serial}"
        listed = kubelet.pod("soak", name, main=self._allocation(gpu, place, name, serial))
        return self._load(gpu, place, Pod(name, _FIRST_PID + serial, listed))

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
            return by_plugin(self._slices(gpu)[place]["uuid"])
        profile = _profile(gpu, gpu.devices[place])
        return by_dra(f"gpu-{gpu.minor}-mig-{profile.name.replace('.', '')}-{profile.id}-{place}")

    def _load(self, gpu: Gpu, place: Place, pod: Pod) -> str:
        began, device, serial = time.monotonic(), gpu.devices[place], next(self._serials)
        load = Load(self._random.randint(5, 100) / 100, (1 + serial % 4000) * 2**20 + serial)
        self._machine.load(_name(gpu, place), load.ratio, pod.pid, load.memory)
        gpu.note_device(began, place, replace(device, pods={**device.pods, pod: load}))
        return f"{pod.name} has {load} on {_name(gpu, place)} (id {device.gi})"

    def _end(self, gpu: Gpu, place: Place, pod: Pod) -> str:
        began, device = time.monotonic(), gpu.devices[place]
        self._machine.load(_name(gpu, place), 0, pod.pid)
        others = {each: load for each, load in device.pods.items() if each != pod}
        gpu.note_device(began, place, replace(device, pods=others))
        if device.is_dynamic and place is not None:
            self._remove_slice(gpu, place)
        return f"{pod.name} leaves {_name(gpu, place)}"

    def _add_slice(self, gpu: Gpu, profile: MigProfile, start: int, *, is_dynamic: bool) -> int:
        began = time.monotonic()
        self._machine.add_slice(str(gpu.index), profile.name, start)
        gi = self._slices(gpu)[start]["gi"]
        gpu.note_device(began, start, Device(next(self._serials), {}, gi, profile.name, is_dynamic))
        return start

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
