"""The part of a host's /dev, /proc and /sys that concerns GPUs, kept in the machine's folder."""

import contextlib
import os
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from gpuwarden.sim import kernel_log, links
from gpuwarden.sim.conditions import UNBOUND
from gpuwarden.sim.state import Gpu, State, Store

# The seconds from the boot to the driver's load.
_BOOT_SECONDS = 30.0
_KERNEL_LOG, _UPTIME = "dev/kmsg", "proc/uptime"
_DRIVER_FOLDERS = ("sys/module/nvidia", "proc/driver/nvidia")
_PCI = "sys/bus/pci/devices"
_NVIDIA, _3D_CONTROLLER, _VGA_CONTROLLER, _BRIDGE = 0x10DE, 0x030200, 0x030000, 0x068000
_UNKNOWN_UUID = "GPU-????????-????-????-????-????????????"
_FABRIC_MANAGER_PID = 1871
# Of a machine with unified memory: its size, and what the system itself takes.
_SYSTEM_KIB, _OWN_KIB = 120 * 2**20, 6 * 2**20


class Link(NamedTuple):
    target: str


# A file's text or a symbolic link, by its path in the folder.
Files = dict[str, str | Link]


def boot(state: State, now: float, age: float = 0.0) -> None:
    """Begin a new boot, whose driver was loaded `age` seconds ago."""
    state.boot_id, state.booted = str(uuid.uuid4()), now - age - _BOOT_SECONDS
    state.driver_loaded, state.logged = time.time() - age, 0


@contextlib.contextmanager
def changing(store: Store, clock: Callable[[], float]) -> Iterator[tuple[State, list[str]]]:
    """Yield the state and a list for new kernel messages, then bring the files up to date."""
    with store.changing(clock) as state:
        before, boot_id = files_of(state), state.boot_id
        if not boot_id:  # an earlier release made this machine, without a host
            boot(state, clock())
        messages: list[str] = []
        yield state, messages
        write(store.folder, state, before, clock(), is_new_boot=state.boot_id != boot_id)
        if messages:
            _log(store.folder, state, messages, clock())


def write(folder: Path, state: State, before: Files, now: float, *, is_new_boot: bool) -> None:
    """Write what differs from `before`. Files that others put in the folder stay."""
    uptime = _uptime(state, now)
    after = files_of(state) | {_UPTIME: f"{uptime:.2f} {uptime:.2f}\n"}
    for name in before.keys() - after.keys():
        _remove(folder, name)
    changed = [name for name, each in after.items() if is_new_boot or before.get(name) != each]
    for parent in {name.rpartition("/")[0] for name in changed}:
        (folder / parent).mkdir(parents=True, exist_ok=True)
    for name in changed:
        _put(folder / name, after[name], is_known=name in before or name == _UPTIME)
    if is_new_boot:
        (folder / "dev").mkdir(exist_ok=True)
        (folder / _KERNEL_LOG).write_bytes(b"")
    if state.driver_epoch and any(name.startswith(_DRIVER_FOLDERS) for name in changed):
        for name in _DRIVER_FOLDERS:
            os.utime(folder / name, (state.driver_loaded, state.driver_loaded))


def clear(folder: Path) -> None:
    """Remove the files of the folder's machine, if it has one."""
    if state := Store(folder).current():
        for name in (*files_of(state), _UPTIME, _KERNEL_LOG):
            _remove(folder, name)


def _uptime(state: State, now: float) -> float:
    return max(0.0, now - state.booted)


def _log(folder: Path, state: State, messages: list[str], now: float) -> None:
    numbered, uptime = enumerate(messages, state.logged + 1), _uptime(state, now)
    with (folder / _KERNEL_LOG).open("ab") as log:
        log.write(b"".join(kernel_log.record(number, uptime, text) for number, text in numbered))
    state.logged += len(messages)


def _put(path: Path, content: str | Link, *, is_known: bool) -> None:
    if isinstance(content, Link):
        path.unlink(missing_ok=True)
        path.symlink_to(content.target)
    elif not content:  # a device file, which processes may hold open
        path.touch()
    elif is_known:  # a reader must never find it empty
        draft = path.with_name(f".{path.name}")
        draft.write_text(content)
        draft.replace(path)
    else:
        path.write_text(content)


def _remove(folder: Path, name: str) -> None:
    (folder / name).unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # up to the first folder that holds something else
        for parent in Path(name).parents[:-1]:
            (folder / parent).rmdir()


def files_of(state: State) -> Files:
    """Return the files that follow from the state alone."""
    if not state.boot_id:
        return {}
    files: Files = {"proc/sys/kernel/random/boot_id": f"{state.boot_id}\n"}
    # A package upgrade replaces this file. Nothing loads it.
    files["libnvidia-ml.so.1"] = "another version\n" if state.library_mismatch else "simulated\n"
    files |= _process(1, "/usr/lib/systemd/systemd") | {"proc/2/comm": "kthreadd\n"}
    # The management controller's display, which has a GPU's class.
    files |= _pci_device("0000:03:00.0", 0x2000, _VGA_CONTROLLER, "ast", vendor=0x1A03)
    for gpu in state.gpus:
        files |= _gpu_files(state, gpu)
    if unified := [gpu for gpu in state.gpus if not gpu.model.memory_mib]:
        files["proc/meminfo"] = _meminfo(sum(gpu.memory for gpu in unified) // 1024)
    if links.has_switches(state):
        driver = "nvidia-nvswitch" if state.driver_epoch else None
        for address in links.SWITCH_ADDRESSES:
            files |= _pci_device(address, links.SWITCH_DEVICE, _BRIDGE, driver)
        if state.driver_epoch and not state.fabric_manager_dead:
            config = "/usr/share/nvidia/nvswitch/fabricmanager.cfg"
            files |= _process(_FABRIC_MANAGER_PID, "/usr/bin/nv-fabricmanager", "-c", config)
            mode = f"FABRIC_MODE={int(state.fabric_partitions)}\n"
            files[f"proc/{_FABRIC_MANAGER_PID}/root{config}"] = mode
    if state.driver_epoch:
        files["sys/module/nvidia/version"] = f"{state.driver_version}\n"
        # It differs with each load, so that the folders get that load's time.
        files["sys/module/nvidia/srcversion"] = f"{state.driver_epoch[:23].upper()}\n"
        files["proc/driver/nvidia/version"] = (
            f"NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  {state.driver_version}  "
            "Release Build  (builder@simulated)  Mon Dec  8 12:00:00 UTC 2025\n"
            "GCC version:  gcc version 13.3.0\n"
        )
    return files


def _meminfo(gpu_kib: int) -> str:
    """Describe a DGX Spark's memory, from which its GPU takes what it needs."""
    available = max(0, _SYSTEM_KIB - _OWN_KIB - gpu_kib)
    sizes = {
        "MemTotal": f"{_SYSTEM_KIB} kB",
        # The page cache has most of what is available.
        "MemFree": f"{available // 16} kB",
        "MemAvailable": f"{available} kB",
        "SwapTotal": "16777212 kB",
        "SwapFree": "16777212 kB",
        "HugePages_Total": "0",
        "HugePages_Free": "0",
        "Hugepagesize": "2048 kB",
    }
    return "".join(f"{name + ':':<16}{size:>11}\n" for name, size in sizes.items())


def _process(pid: int, *command: str) -> Files:
    return {
        f"proc/{pid}/comm": command[0].rpartition("/")[2][:15] + "\n",
        f"proc/{pid}/cmdline": "".join(f"{word}\0" for word in command),
    }


def _pci_device(
    address: str, device: int, kind: int, driver: str | None, vendor: int = _NVIDIA
) -> Files:
    files: Files = {
        f"{_PCI}/{address}/vendor": f"{vendor:#06x}\n",
        f"{_PCI}/{address}/device": f"{device:#06x}\n",
        f"{_PCI}/{address}/class": f"{kind:#08x}\n",
    }
    if driver:
        files[f"{_PCI}/{address}/driver"] = Link(f"../../drivers/{driver}")
        files[f"sys/bus/pci/drivers/{driver}/bind"] = ""
    return files


def _gpu_files(state: State, gpu: Gpu) -> Files:
    # Nothing removes the device file of a GPU that goes.
    files: Files = {} if gpu.hidden else {f"dev/nvidia{gpu.minor}": ""}
    if "removed" in gpu.conditions:
        return files
    is_bound = state.driver_epoch is not None and UNBOUND.isdisjoint(gpu.conditions)
    driver = "vfio-pci" if "vfio" in gpu.conditions else "nvidia" if is_bound else None
    kind = _VGA_CONTROLLER if gpu.model.fan else _3D_CONTROLLER
    files |= _pci_device(gpu.address, gpu.model.pci_device, kind, driver)
    if "virtual-function" in gpu.conditions:
        address = gpu.address.removesuffix("0") + "4"
        files |= _pci_device(address, gpu.model.pci_device, kind, driver)
        files[f"{_PCI}/{address}/physfn"] = Link(f"../{gpu.address}")
        files[f"{_PCI}/{gpu.address}/virtfn0"] = Link(f"../{address}")
    if is_bound:
        files[f"proc/driver/nvidia/gpus/{gpu.address}/information"] = _information(state, gpu)
    return files


def _information(state: State, gpu: Gpu) -> str:
    has_started = "init-failed" not in gpu.conditions
    return (
        f"Model: \t\t {gpu.model.name}\n"
        f"IRQ:   \t\t {16 + gpu.index}\n"
        f"GPU UUID: \t {gpu.uuid if has_started else _UNKNOWN_UUID}\n"
        f"Video BIOS: \t {'96.00.99.00.01' if has_started else '??.??.??.??.??'}\n"
        "Bus Type: \t PCIe\n"
        "DMA Size: \t 52 bits\n"
        "DMA Mask: \t 0xfffffffffffff\n"
        f"Bus Location: \t {gpu.address}\n"
        f"Device Minor: \t {gpu.minor}\n"
        f"GPU Firmware: \t {state.driver_version if has_started else 'N/A'}\n"
        "GPU Excluded:\t No\n"
    )
