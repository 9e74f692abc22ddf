"""What the library holds for one process: whether it is open, and what its handles mean."""

import fcntl
import itertools
import threading
import time
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

from gpuwarden.sim import drivers
from gpuwarden.sim.nvml.abi import Code, NvmlError, address_in, require
from gpuwarden.sim.state import OPEN_LOCK, Gpu, Instance, State, Store

_T = TypeVar("_T")


class DeviceRef(NamedTuple):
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
    def __init__(self, folder: Path, clock: Callable[[], float]) -> None:
        self.clock = clock
        # Handles, sample buffers and event sets, by the address that the caller was given.
        self.objects: dict[int, object] = {}
        self.store = Store(folder)
        self._addresses: dict[Hashable, int] = {}
        self._free_addresses = itertools.count(0x1000, 0x10)
        self._opened = 0
        self._open_lock: IO[str] | None = None
        # As the real library, it has each GPU's device file open.
        self._files: list[IO[str]] = []
        self.calling = threading.local()
        self._epoch: str | None = None
        self._unattached: set[int] = set()
        # The machine's index of each GPU in this process's list.
        self.listed: list[int] = []

    def open(self) -> None:
        state = self.store.current()
        if state is None or state.driver_epoch is None:
            raise NvmlError(Code.DRIVER_NOT_LOADED)
        if not self._opened:
            self._open_lock = (self.store.folder / OPEN_LOCK).open("a")
            fcntl.flock(self._open_lock, fcntl.LOCK_SH)
            (self.store.folder / "dev").mkdir(exist_ok=True)
            self._files = [
                (self.store.folder / f"dev/nvidia{each.minor}").open("a")
                for each in state.gpus
                if not each.hidden
            ]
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

    def exports(self, function: str) -> bool:
        """Whether the library of the machine's driver version has that function."""
        state = self.store.current()
        return state is None or drivers.exports(state.driver_version, function)

    def has_company(self) -> bool:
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
        state = self.store.current()
        if state is None or state.driver_epoch is None:
            raise NvmlError(Code.DRIVER_NOT_LOADED)
        require(state.driver_epoch == self._epoch, Code.UNINITIALIZED)
        return state

    def reach(self, index: int) -> Gpu:
        """Talk to a GPU. This blocks for as long as it hangs."""
        call = getattr(self.calling, "name", "")
        while (gpu := self.state.gpus[index]).hanging or call in gpu.stalling:
            time.sleep(0.05)
        if gpu.failing.get(call):
            with self.store.changing(self.clock) as state:
                # Another thread may have been first.
                if left := state.gpus[index].failing.get(call):
                    state.gpus[index].failing[call] = left - 1
            require(not left, Code.UNKNOWN)
        require(not gpu.blocked, Code.OPERATING_SYSTEM)
        require(not gpu.lost and index not in self._unattached, Code.GPU_IS_LOST)
        return gpu

    def instant(self, gpu: Gpu) -> tuple[Gpu, float]:
        """The GPU and the time, of one moment. An old load would else be counted for too long."""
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
        thing = self.objects.get(address_in(pointer))
        if not isinstance(thing, kind):
            raise NvmlError(Code.INVALID_ARGUMENT)
        return thing

    def free(self, pointer: Any, kind: type) -> None:
        self.lookup(pointer, kind)
        del self.objects[address_in(pointer)]

    def gpu_address(self, gpu: Gpu) -> int:
        reference = DeviceRef(gpu.index, gpu.attachment)
        return self.allocate(reference, reusing=reference)

    def resolve(self, reference: DeviceRef) -> Device:
        gpu = self.reach(reference.gpu_index)
        require(gpu.attachment == reference.attachment, Code.INVALID_ARGUMENT)
        if reference.instance_serial is None:
            return Device(gpu, None, 0)
        for instance in gpu.instances:
            if instance.serial == reference.instance_serial and reference.member <= max(
                len(instance.slots) - 1, 0
            ):
                return Device(gpu, instance, reference.member)
        raise NvmlError(Code.INVALID_ARGUMENT)

    def device(self, handle: Any) -> Device:
        return self.resolve(self.lookup(handle, DeviceRef))

    def compute_mode_holder(self, handle: Any) -> Device:
        """With MIG on, the compute mode belongs to each MIG device."""
        device = self.device(handle)
        is_known = drivers.has_compute_modes_for_slices(self.state.driver_version)
        require(device.instance is None or is_known, Code.INVALID_ARGUMENT)
        return device

    def gpu(self, handle: Any) -> Gpu:
        """For the calls that a MIG handle cannot make."""
        gpu, instance, _ = self.device(handle)
        require(instance is None, Code.INVALID_ARGUMENT)
        return gpu

    def hardware(self, handle: Any) -> Gpu:
        """For the calls that a vGPU guest cannot make either."""
        gpu = self.gpu(handle)
        require(not gpu.model.guest)
        return gpu
