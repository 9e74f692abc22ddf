"""Builds the simulated machine, and changes its layouts, loads and faults."""

import contextlib
import fcntl
import re
import time
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from gpuwarden.sim import DCGM_LIBRARY_FILE, SimError, partitions
from gpuwarden.sim.models import MODELS
from gpuwarden.sim.nvml import FUNCTIONS
from gpuwarden.sim.state import OPEN_LOCK, Dcgm, Event, Gpu, Instance, Load, State, Store

MAX_GPUS = 128
_MAX_XIDS_AT_ONCE = 20_000
# The faults that are a flag of a whole GPU, with the flags that each sets. The first is its own.
_FLAGS = {
    "lost": ("lost",),
    "unlisted": ("unlisted", "lost"),
    "hang": ("hanging",),
    "gpm": ("gpm_fault",),
    "remap-pending": ("remap_pending",),
    "remap-failed": ("remap_failed",),
    "hidden": ("hidden", "unlisted", "lost"),
    "blocked": ("blocked",),
}
_GPU_FAULTS = (*_FLAGS, "ecc")


class Machine:
    """The machine in one folder. A method that refuses raises SimError.

    A GPU is named by index, UUID or PCI bus id, and a device as `GPU` or `GPU:START`.
    """

    # The events to keep for each GPU. Every process that reads the machine loads them all.
    max_events = _MAX_XIDS_AT_ONCE

    def __init__(self, folder: Path, clock: Callable[[], float] = time.monotonic) -> None:
        self.folder = folder
        self._store = Store(folder)
        self._clock = clock
        self._change = partial(self._store.changing, clock)

    def exists(self) -> bool:
        return self._store.current() is not None

    def create(
        self,
        spec: str,
        *,
        privileged: bool = True,
        unstable_minors: bool = False,
        nvswitch: bool = False,
        dcgm: bool = False,
    ) -> None:
        """Replace the machine with one that has the GPUs of `spec`, such as `h100*2,t4`."""
        kinds = _parse_spec(spec)
        now = self._clock()
        gpus = [
            Gpu(index=index, kind=kind, minor=(index + 1) % len(kinds), settled=now)
            for index, kind in enumerate(kinds)
        ]
        state = State(gpus=gpus, driver_epoch=uuid.uuid4().hex, dcgm=Dcgm() if dcgm else None)
        state.privileged, state.nvswitch = privileged, nvswitch
        state.unstable_minors = unstable_minors
        with contextlib.suppress(OSError):  # taking the lock then reports the error
            self.folder.mkdir(parents=True, exist_ok=True)
        with self._store.locked():
            self._store.save(state)
            library = self.folder / DCGM_LIBRARY_FILE
            library.touch() if dcgm else library.unlink(missing_ok=True)

    def set_dcgm(self, mode: str, version: str | None = None) -> None:
        with self._change() as state:
            if not state.dcgm:
                raise SimError("this machine has no DCGM; make one with 'gpuwarden sim new --dcgm'")
            state.dcgm.starts += mode == "restart"
            state.dcgm.mode, state.dcgm.version = mode, version or state.dcgm.version

    def set_mig(self, name: str, on: bool) -> None:
        with self._change() as state:
            partitions.set_mig(state, _find_gpu(state, name), on)

    def add_slice(
        self,
        name: str,
        profile: str,
        start: int,
        compute_instances: int = 1,
        *,
        like_mig_parted: bool = False,
    ) -> None:
        """Turn MIG on and create a GPU instance with that many compute instances.

        A single compute instance fills it. With `like_mig_parted` it never gets the large one-slice
        profile.
        """
        with self._change() as state:
            gpu = _find_gpu(state, name)
            partitions.set_mig(state, gpu, True)
            instance = partitions.add_instance(state, gpu, profile, start)
            room = gpu.profile_of(instance).compute_slices
            if compute_instances < 0:
                raise SimError(f"{profile} holds 0 to {room} compute instances")
            slices = room if compute_instances == 1 else 1
            fitting = [each for each in gpu.compute_profiles(instance) if each.slices == slices]
            part = fitting[-1 if compute_instances == 1 and not like_mig_parted else 0]
            for _ in range(compute_instances):
                partitions.add_compute_instance(gpu, instance, part)

    def remove_slice(self, name: str, start: int) -> None:
        with self._change() as state:
            gpu = _find_gpu(state, name)
            gpu.instances.remove(_find_instance(gpu, start))

    def load(
        self, device: str, ratio: float, pid: int | None = None, memory: int = 0, mps: bool = False
    ) -> None:
        """Set the load of process `pid` on a device. Without a pid it replaces all loads."""
        if not 0 <= ratio <= 1:
            raise SimError(f"a load of {ratio} is impossible; give a ratio from 0 to 1")
        with self._change() as state:
            gpu, instance = _find_device(state, device)
            if gpu.mig and not instance:
                raise SimError(f"GPU {gpu.index} has MIG on; load a slice, as {gpu.index}:START")
            target = instance or gpu
            target.loads = [each for each in target.loads if pid and each.pid not in (pid, None)]
            if ratio:
                target.loads.append(Load(ratio, memory, pid, mps))
            mib = gpu.profile_of(instance).memory_mib if instance else gpu.model.memory_mib
            if mib and target.memory > mib * 2**20:
                raise SimError(f"{device} has {mib} MiB in all; ask for less memory")

    def fault(self, device: str, fault: str) -> None:
        """Give a device a fault, in the words of `gpuwarden sim fault`."""
        with self._change() as state:
            gpu, instance = _find_device(state, device)
            if xid := re.fullmatch(r"xid=([0-9]{1,4})(?:\*([0-9]{1,18}))?", fault):
                gi, times = instance.gi if instance else None, int(xid[2] or 1)
                if times > _MAX_XIDS_AT_ONCE:
                    raise SimError(f"the limit is {_MAX_XIDS_AT_ONCE} XIDs at once; ask for fewer")
                gpu.events += [Event(state.next_serial(), int(xid[1]), gi) for _ in range(times)]
                del gpu.events[: -self.max_events]
            elif call := re.fullmatch(r"(fail|stall)=(nvml\w+)(?:\*([0-9]{1,4}))?", fault):
                if call[2] not in FUNCTIONS:
                    raise SimError(
                        f"the library has no {call[2][:100]}; name it as nvml.h does, with any _v2"
                    )
                if call[1] == "stall":
                    gpu.stalling.append(call[2])
                else:
                    gpu.failing[call[2]] = int(call[3] or 10**9)
            elif fault == "gpm":
                (instance or gpu).gpm_fault = True
            elif fault in ("ghost", "stuck"):
                (instance or gpu).dcgm_fault = fault
            elif fault == "none" and instance:
                instance.gpm_fault, instance.dcgm_fault = False, ""
            elif fault == "none":
                if gpu.hidden and self._device_file(gpu).parent.is_dir():
                    self._device_file(gpu).touch()
                gpu.hidden = False
                _clear_faults(gpu)
                # A reset does not clear these.
                gpu.remap_failed, gpu.blocked, gpu.failing, gpu.stalling = False, False, {}, []
            elif fault not in _GPU_FAULTS and not re.fullmatch(r"recovery=[0-9]{1,2}", fault):
                raise SimError(
                    f"{fault[:100]!r} is not a fault; use xid=N, recovery=N, fail=CALL, "
                    f"stall=CALL, {', '.join(_GPU_FAULTS)}, ghost, stuck or none"
                )
            elif instance:
                raise SimError(f"'{fault}' hits a whole GPU; name it without ':START'")
            elif fault.startswith("recovery="):
                gpu.recovery_action = int(fault.partition("=")[2])
            else:
                gpu.uncorrectable_errors += fault == "ecc"
                for flag in _FLAGS.get(fault, ()):
                    setattr(gpu, flag, True)
                if fault == "hidden":
                    self._device_file(gpu).unlink(missing_ok=True)

    def configure(
        self,
        name: str,
        *,
        persistence: bool | None = None,
        compute_mode: int | None = None,
        watts: int | None = None,
    ) -> None:
        """Change a GPU's settings, or the compute mode of each compute instance of a slice."""
        with self._change() as state:
            gpu, instance = _find_device(state, name)
            if instance:
                if compute_mode is None or (persistence, watts) != (None, None):
                    raise SimError("a slice has only a compute mode; set the rest on its GPU")
                instance.compute_modes = {start: compute_mode for start, _ in instance.parts}
                return
            gpu.persistence = gpu.persistence if persistence is None else persistence
            gpu.compute_mode = gpu.compute_mode if compute_mode is None else compute_mode
            gpu.power_limit = gpu.power_limit if watts is None else watts * 1000

    def reset(self, *names: str, like_smi: bool = False) -> list[str]:
        """Reset GPUs and return their bus ids. `like_smi` adds the refusals of nvidia-smi."""
        with self._change() as state, (self.folder / OPEN_LOCK).open("a") as lock:
            gpus = [_find_gpu(state, name) for name in names]
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise SimError(
                    f"In use by another client: GPU {gpus[0].index} is in use; end every process "
                    "that has the library open"
                ) from None
            for gpu in gpus if like_smi else ():
                if gpu.model.passthrough:
                    raise SimError(f"Resetting GPU {gpu.bus_id} is not supported.")
                if gpu.lost or gpu.blocked or gpu.model.guest or not state.privileged:
                    raise SimError(f"GPU {gpu.index} cannot be reset from here; reboot")
                if (gpu.persistence and not gpu.hanging) or any(e.pid for e in gpu.all_loads):
                    raise SimError(f"In use by another client: GPU {gpu.index} is not idle")
            for gpu in gpus:
                _wipe(gpu)
                gpu.mig, gpu.mig_pending = gpu.pending_mode, None
                gpu.resets += 1
        return [gpu.bus_id for gpu in gpus]

    def unload_driver(self) -> None:
        with self._change() as state:
            state.driver_epoch = None

    def load_driver(self, version: str | None = None) -> None:
        """Load the driver again, which wipes the layouts and gives the GPUs other minors."""
        with self._change() as state:
            state.driver_epoch = uuid.uuid4().hex
            state.driver_version = version or state.driver_version
            for gpu in state.gpus:
                _wipe(gpu)
                gpu.joules = 0.0
                # Only Ampere stores the mode.
                gpu.mig, gpu.mig_pending = gpu.pending_mode and gpu.model.capability < (9, 0), None
            # The next rotation of the indexes, but never the indexes themselves.
            shift = state.gpus[0].minor % max(len(state.gpus) - 1, 1) + 1
            for gpu in state.gpus:
                gpu.minor = (gpu.index + shift) % len(state.gpus)

    def describe(self) -> dict[str, Any]:
        return {"gpus": [_describe(gpu) for gpu in self._store.load().gpus]}

    def _device_file(self, gpu: Gpu) -> Path:
        return self.folder / f"dev/nvidia{gpu.minor}"


def _parse_spec(spec: str) -> list[str]:
    kinds: list[str] = []
    for term in spec.lower().replace(" ", "").split(","):
        found = re.fullmatch(r"([a-z0-9-]+)(?:\*([1-9][0-9]{0,3}))?", term)
        if not found or found[1] not in MODELS:
            raise SimError(
                f"{term[:100]!r} is not MODEL or MODEL*N; the models: {', '.join(MODELS)}"
            )
        kinds += [found[1]] * int(found[2] or 1)
    if len(kinds) > MAX_GPUS:
        raise SimError(f"{len(kinds)} GPUs are too many; the limit is {MAX_GPUS}")
    return kinds


def _find_gpu(state: State, name: str) -> Gpu:
    for gpu in state.gpus:
        names = (str(gpu.index), gpu.uuid, gpu.bus_id, gpu.bus_id[4:])
        if name.lower() in (each.lower() for each in names):
            return gpu
    raise SimError(
        f"there is no GPU {name[:100]!r}; give an index from 0 to {len(state.gpus) - 1}, "
        "a UUID or a PCI bus id"
    )


def _find_instance(gpu: Gpu, start: int) -> Instance:
    for instance in gpu.instances:
        if instance.start == start:
            return instance
    raise SimError(f"no slice of GPU {gpu.index} starts at {start}; see 'gpuwarden sim show'")


def _find_device(state: State, device: str) -> tuple[Gpu, Instance | None]:
    if sliced := re.fullmatch(r"(.+):([0-9]{1,3})", device):
        gpu = _find_gpu(state, sliced[1])
        return gpu, _find_instance(gpu, int(sliced[2]))
    return _find_gpu(state, device), None


def _clear_faults(gpu: Gpu) -> None:
    gpu.attachment += gpu.lost
    gpu.lost = gpu.unlisted = gpu.hidden
    gpu.hanging = gpu.remap_pending = False
    gpu.uncorrectable_errors = gpu.recovery_action = 0
    for target in (gpu, *gpu.instances):
        target.gpm_fault, target.dcgm_fault = False, ""


def _wipe(gpu: Gpu) -> None:
    _clear_faults(gpu)
    gpu.attachment += 1
    gpu.instances, gpu.loads, gpu.busy = [], [], 0.0
    gpu.compute_mode, gpu.power_limit = 0, None


def _describe(gpu: Gpu) -> dict[str, Any]:
    faults = {name: getattr(gpu, own) for name, (own, *_) in _FLAGS.items()}
    faults |= {"ecc": gpu.uncorrectable_errors > 0, "recovery": gpu.recovery_action > 0}
    faults |= {f"fail={call}": left > 0 for call, left in gpu.failing.items()}
    faults |= {f"stall={call}": True for call in gpu.stalling}
    return {
        "index": gpu.index,
        "minor": gpu.minor,
        "uuid": gpu.uuid,
        "resets": gpu.resets,
        "model": gpu.kind,
        "pci_bus_id": gpu.bus_id,
        "mig": gpu.mig,
        "mig_pending": gpu.pending_mode,
        "persistence": gpu.persistence,
        "compute_mode": gpu.compute_mode,
        "power_limit": gpu.power_limit,
        "changes": gpu.changes,
        "load": gpu.ratio,
        "faults": [name for name, present in faults.items() if present],
        "slices": [_describe_slice(gpu, e) for e in sorted(gpu.instances, key=lambda e: e.start)],
    }


def _describe_slice(gpu: Gpu, instance: Instance) -> dict[str, Any]:
    profile, starts = gpu.profile_of(instance), sorted(dict(instance.parts))
    return {
        "profile": instance.profile,
        "profile_id": profile.id,
        "start": instance.start,
        "size": profile.size,
        "gi": instance.gi,
        "uuid": gpu.mig_uuid(instance) if instance.slots else None,
        "compute_instances": sorted(instance.parts),
        "multiprocessors": [gpu.compute_profile_at(instance, e).multiprocessors for e in starts],
        "compute_modes": [instance.compute_modes.get(each, 0) for each in starts],
        "load": instance.ratio,
    }
