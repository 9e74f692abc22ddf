"""What the library holds for one process: whether it is open, and what its handles mean."""

import fcntl
import itertools
import os
import threading
import time
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

from gpuwarden.sim import drivers
from gpuwarden.sim.nvml.abi import Code, NvmlError, address_in, first, require
from gpuwarden.sim.state import OPEN_LOCK, Gpu, Instance, State, Store

_T = TypeVar("_T")
_DRIVER_LOCK = "driver.lock"


class DeviceRef(NamedTuple):
    """What a device's handle stands for. It goes stale when the GPU is attached again."""

    gpu_index: int
    attachment: int
    instance_serial: int | None = None
    member: int = 0


class Device(NamedTuple):
    """A GPU, or one compute instance (`member`) of one of its GPU instances."""

    gpu: Gpu
    instance: Instance | None
    member: int


class Session:
    """One process's use of the library. Its methods raise NvmlError."""

    def __init__(self, folder: Path, clock: Callable[[], float]) -> None:
        self.clock = clock
        # Handles, sample buffers and event sets, by the address that the caller was given.
        self.objects: dict[int, object] = {}
        self.store = Store(folder)
        self._addresses: dict[Hashable, int] = {}
        self._free_addresses = itertools.count(0x1000, 0x10)
        self._opened = 0
        self._open_lock: IO[str] | None = None
        # Like the real library, it keeps each GPU's device file open.
        self._files: list[IO[str]] = []
        self.calling = threading.local()
        self._epoch: str | None = None
        self._unattached: set[int] = set()
        # The machine's index of each GPU in this process's list.
        self.listed: list[int] = []

    def open(self) -> None:
        state = self._loaded_state()
        if not self._opened:
            require(not state.library_mismatch, Code.LIB_RM_VERSION_MISMATCH)
            (self.store.folder / "dev").mkdir(exist_ok=True)
            visible = (each for each in state.gpus if not each.hidden)
            paths = [self.store.folder / f"dev/nvidia{each.minor}" for each in visible]
            is_denied = any(path.exists() and not os.access(path, os.W_OK) for path in paths)
            require(not is_denied, Code.NO_PERMISSION)
            self._open_lock = (self.store.folder / OPEN_LOCK).open("a")
            fcntl.flock(self._open_lock, fcntl.LOCK_SH)
            self._files = [path.open("a") for path in paths]
            self._epoch = state.driver_epoch
            # A GPU that cannot be attached now stays out of this process's reach.
            self._unattached = {gpu.index for gpu in state.gpus if gpu.lost}
            self.listed = [gpu.index for gpu in state.gpus if not gpu.unlisted]
        self._opened += 1

    def close(self) -> None:
        require(self._opened, Code.UNINITIALIZED)
        self._opened -= 1
        if not self._opened and self._open_lock:
            for file in (self._open_lock, *self._files):
                file.close()
            self.objects.clear()

    def is_open_elsewhere(self) -> bool:
        """Whether another process has the library open."""
        assert self._open_lock
        try:
            fcntl.flock(self._open_lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        finally:
            fcntl.flock(self._open_lock, fcntl.LOCK_SH)
        return False

    @property
    def state(self) -> State:
        require(self._opened, Code.UNINITIALIZED)
        state = self._loaded_state()
        require(state.driver_epoch == self._epoch, Code.UNINITIALIZED)
        return state

    def _loaded_state(self) -> State:
        if (state := self.store.current()) is None or state.driver_epoch is None:
            raise NvmlError(Code.DRIVER_NOT_LOADED)
        return state

    def contact(self, index: int) -> Gpu:
        """Return a GPU's state, or fail as its faults demand. It blocks while the GPU hangs."""
        call = getattr(self.calling, "name", "")
        while _blocks(seen := self.state, index, call):
            time.sleep(0.05)
        gpu = seen.gpus[index]
        if any("gsp-timeout" in each.conditions for each in seen.gpus):
            gpu = self._pass_driver_lock(index)
        if gpu.failing.get(call):
            with self.store.changing(self.clock) as state:
                # Another thread may have been first.
                if left := state.gpus[index].failing.get(call):
                    state.gpus[index].failing[call] = left - 1
            require(not left, Code.UNKNOWN)
        require(not gpu.blocked, Code.OPERATING_SYSTEM)
        require(not gpu.lost and index not in self._unattached, Code.GPU_IS_LOST)
        return gpu

    def _pass_driver_lock(self, index: int) -> Gpu:
        """Wait for the lock of the whole driver, and hold it while this GPU's firmware is mute."""
        with (self.store.folder / _DRIVER_LOCK).open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            began = time.monotonic()
            while timeout := (gpu := self.state.gpus[index]).conditions.get("gsp-timeout"):
                require(time.monotonic() < began + timeout, Code.TIMEOUT)
                time.sleep(0.02)
        return gpu

    def gpu_and_time(self, gpu: Gpu) -> tuple[Gpu, float]:
        """Return a GPU's state and the time together, so that no old load counts for too long."""
        while True:
            state, now = self.state, self.clock()
            if self.state is state:
                return state.gpus[gpu.index], now

    def allocate(self, thing: object, reusing: Hashable | None = None) -> int:
        """Give `thing` an address; the same `reusing` key gets the same address again."""
        address = next(self._free_addresses)
        if reusing is not None:
            address = self._addresses.setdefault(reusing, address)
        self.objects[address] = thing
        return address

    def lookup(self, pointer: Any, kind: type[_T]) -> _T:
        require(self._opened, Code.UNINITIALIZED)
        if not isinstance(thing := self.objects.get(address_in(pointer)), kind):
            raise NvmlError(Code.INVALID_ARGUMENT)
        return thing

    def free(self, pointer: Any, kind: type) -> None:
        self.lookup(pointer, kind)
        del self.objects[address_in(pointer)]

    def gpu_address(self, gpu: Gpu) -> int:
        reference = DeviceRef(gpu.index, gpu.attachment)
        return self.allocate(reference, reusing=reference)

    def resolve(self, reference: DeviceRef) -> Device:
        gpu = self.contact(reference.gpu_index)
        require(gpu.attachment == reference.attachment, Code.INVALID_ARGUMENT)
        if reference.instance_serial is None:
            return Device(gpu, None, 0)
        instance = _instance_in(gpu, reference)
        require(reference.member <= max(len(instance.slots) - 1, 0), Code.INVALID_ARGUMENT)
        return Device(gpu, instance, reference.member)

    def resolve_instance(self, reference: DeviceRef) -> tuple[Gpu, Instance]:
        gpu = self.resolve(reference).gpu
        return gpu, _instance_in(gpu, reference)

    def device(self, handle: Any) -> Device:
        return self.resolve(self.lookup(handle, DeviceRef))

    def compute_mode_device(self, handle: Any) -> Device:
        """Return a device whose compute mode is asked for. Older drivers refuse MIG devices."""
        device = self.device(handle)
        is_known = drivers.has_compute_modes_for_slices(self.state.driver_version)
        require(device.instance is None or is_known, Code.INVALID_ARGUMENT)
        return device

    def gpu(self, handle: Any) -> Gpu:
        """Return the GPU of a handle, and refuse a MIG device's handle."""
        gpu, instance, _ = self.device(handle)
        require(instance is None, Code.INVALID_ARGUMENT)
        return gpu

    def physical_gpu(self, handle: Any) -> Gpu:
        """Return the GPU of a handle, and refuse both a MIG device and a vGPU guest."""
        gpu = self.gpu(handle)
        require(not gpu.model.guest)
        return gpu


def _blocks(state: State, index: int, call: str) -> bool:
    gpu = state.gpus[index]
    return gpu.hanging or call in gpu.stalling or state.is_stalled


def _instance_in(gpu: Gpu, reference: DeviceRef) -> Instance:
    found = (each for each in gpu.instances if each.serial == reference.instance_serial)
    return first(found, Code.INVALID_ARGUMENT)
