"""Builds the simulated machine, and changes its layouts, loads and faults."""

import contextlib
import fcntl
import random
import re
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from gpuwarden.sim import DCGM_LIBRARY_FILE, SimError, faults, host, partitions
from gpuwarden.sim.conditions import Remedy
from gpuwarden.sim.dcgm import switches
from gpuwarden.sim.description import describe
from gpuwarden.sim.models import MODELS
from gpuwarden.sim.names import find_device, find_gpu, find_instance
from gpuwarden.sim.state import OPEN_LOCK, Dcgm, Gpu, Load, State, Store

MAX_GPUS = 128
MAX_SEED = 2**32 - 1
_LONGEST_MESSAGE = 1024


class Machine:
    """The machine in one folder. A method that refuses raises SimError.

    A GPU is named by index, UUID or PCI bus id, and a device as `GPU` or `GPU:START`.
    """

    # The events to keep for each GPU. Every process that reads the machine loads them all.
    max_events = faults.MAX_XIDS_AT_ONCE

    def __init__(self, folder: Path, clock: Callable[[], float] = time.monotonic) -> None:
        self.folder = folder
        self._store = Store(folder)
        self._clock = clock

    def exists(self) -> bool:
        return self._store.current() is not None

    def own_seed(self) -> int:
        """Return the seed that this folder's machine has been given, or else a random one."""
        state = self._store.current()
        return (state.gpus[0].seed if state and state.gpus else 0) or random.randint(1, MAX_SEED)

    def create(
        self,
        spec: str,
        *,
        privileged: bool = True,
        unstable_minors: bool = False,
        nvswitch: bool = False,
        bridged: bool = False,
        dcgm: bool = False,
        age: float = 0.0,
        seed: int = 0,
    ) -> None:
        """Replace the machine with one that has the GPUs of `spec`, such as `h100*2,t4`.

        Its driver was loaded `age` seconds ago. Machines with the same `seed` share UUIDs.
        """
        if nvswitch and bridged:
            raise SimError("links lead to a switch or over a bridge; choose one of the two")
        if self.folder.resolve() == Path("/"):
            raise SimError("a machine in / would write to the real /dev; choose another folder")
        kinds = _parse_spec(spec)
        now = self._clock()
        gpus = [
            Gpu(index=index, kind=kind, minor=(index + 1) % len(kinds), settled=now, seed=seed)
            for index, kind in enumerate(kinds)
        ]
        state = State(gpus=gpus, driver_epoch=uuid.uuid4().hex, dcgm=Dcgm() if dcgm else None)
        state.privileged, state.nvswitch = privileged, nvswitch
        state.unstable_minors, state.bridged = unstable_minors, bridged
        host.boot(state, now, age)
        with contextlib.suppress(OSError):  # taking the lock then reports the error
            self.folder.mkdir(parents=True, exist_ok=True)
        with self._store.locked():
            before = host.files_of(old) if (old := self._store.current()) else {}
            host.write(self.folder, state, before, now, is_new_boot=True)
            self._store.save(state)
            library = self.folder / DCGM_LIBRARY_FILE
            library.touch() if dcgm else library.unlink(missing_ok=True)

    def set_dcgm(self, mode: str, version: str | None = None) -> None:
        with self._change() as state:
            if not state.dcgm:
                raise SimError("this machine has no DCGM; make one with 'gpuwarden sim new --dcgm'")
            state.dcgm.starts += mode == "restart"
            state.dcgm.mode, state.dcgm.version = mode, version or state.dcgm.version

    def fault_switch(self, name: str, fault: str) -> None:
        """Give a switch, such as `1`, or its link, such as `1:4`, a fault in place of its last."""
        with self._change() as state:
            ports = switches.ports_of(state)
            names = {f"{switch}:{port}" for switch, some in ports.items() for port in some}
            if name not in names and name not in map(str, ports):
                raise SimError(f"there is no switch or link {name!r}; give SWITCH or SWITCH:LINK")
            choices = ("down", "off") if name in names else ("silent",)
            if fault not in (*choices, "clear") and not re.fullmatch(r"sxid=[0-9]{1,6}", fault):
                raise SimError(f"{fault!r} is no fault; use {', '.join(choices)}, sxid=N or clear")
            state.switch_faults[name] = "" if fault == "clear" else fault

    def set_mig(self, name: str, on: bool) -> None:
        with self._change() as state:
            partitions.set_mig(state, find_gpu(state, name), on)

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
            gpu = find_gpu(state, name)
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
            gpu = find_gpu(state, name)
            gpu.instances.remove(find_instance(gpu, start))

    def load(
        self, device: str, ratio: float, pid: int | None = None, memory: int = 0, mps: bool = False
    ) -> None:
        """Set the load of process `pid` on a device. Without a pid it replaces all loads."""
        if not 0 <= ratio <= 1:
            raise SimError(f"a load of {ratio} is impossible; give a ratio from 0 to 1")
        with self._change() as state:
            gpu, instance = find_device(state, device)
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
        """Give a fault to a device, `all` GPUs or the `node`, as `gpuwarden sim fault` does."""
        with host.changing(self._store, self._clock) as (state, messages):
            if device == "node":
                messages += faults.start_on_node(state, fault)
            elif device == "all":
                messages += faults.start_on_all(state, fault)
            else:
                messages += faults.start(state, *find_device(state, device), fault)
            for gpu in state.gpus:
                del gpu.events[: -self.max_events]

    def log(self, text: str) -> None:
        """Add one record to the kernel log."""
        if len(text) > _LONGEST_MESSAGE:
            raise SimError(f"a record holds {_LONGEST_MESSAGE} characters; split the text")
        with host.changing(self._store, self._clock) as (_, messages):
            messages.append(text)

    def refresh(self) -> None:
        """Bring `proc/uptime` up to the clock, as every change does."""
        with self._change():
            pass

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
            gpu, instance = find_device(state, name)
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
            gpus = [find_gpu(state, name) for name in names]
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
                is_stuck = gpu.hanging or "gsp-timeout" in gpu.conditions
                if (gpu.persistence and not is_stuck) or any(e.pid for e in gpu.all_loads):
                    raise SimError(f"In use by another client: GPU {gpu.index} is not idle")
            for gpu in gpus:
                _wipe(gpu, Remedy.RESET)
                gpu.mig, gpu.mig_pending = gpu.pending_mode, None
                gpu.resets += 1
        return [gpu.bus_id for gpu in gpus]

    def unload_driver(self) -> None:
        with self._change() as state:
            state.driver_epoch = None

    def load_driver(self, version: str | None = None) -> None:
        """Load the driver again, which wipes the layouts and gives the GPUs other minors."""
        with self._change() as state:
            state.driver_version = version or state.driver_version
            _load_driver(state, Remedy.RESET)

    def reboot(self) -> None:
        """Begin a new boot with an empty log. Faults of the hardware and the setup stay."""
        with self._change() as state:
            faults.end_on_node(state)
            _load_driver(state, Remedy.REBOOT)
            host.boot(state, self._clock())

    def describe(self) -> dict[str, Any]:
        return describe(self._store.load())

    @contextlib.contextmanager
    def _change(self) -> Iterator[State]:
        with host.changing(self._store, self._clock) as (state, _):
            yield state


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


def _load_driver(state: State, remedy: Remedy) -> None:
    state.driver_epoch, state.driver_loaded = uuid.uuid4().hex, time.time()
    state.library_mismatch = False
    # The next rotation of the indexes, but never the indexes themselves.
    shift = state.gpus[0].minor % max(len(state.gpus) - 1, 1) + 1
    for gpu in state.gpus:
        _wipe(gpu, remedy)
        gpu.joules, gpu.minor = 0.0, (gpu.index + shift) % len(state.gpus)
        # Only Ampere stores the mode.
        gpu.mig, gpu.mig_pending = gpu.pending_mode and gpu.model.capability < (9, 0), None


def _wipe(gpu: Gpu, remedy: Remedy) -> None:
    faults.end(gpu, remedy)
    gpu.attachment += 1
    gpu.instances, gpu.loads, gpu.busy = [], [], 0.0
    gpu.compute_mode, gpu.power_limit = 0, None
    gpu.earlier_corrected_errors += gpu.totals.get("ecc-storm", 0.0)
    gpu.totals = {}
