"""Carries out `gpuwarden mig show`."""

from collections.abc import Sequence

from gpuwarden.model import control
from gpuwarden.model.addresses import find_gpu
from gpuwarden.model.devices import Gpu
from gpuwarden.model.setups import Instance, Setup
from gpuwarden.model.snapshot import Device
from gpuwarden.repair.context import Monitor
from gpuwarden.repair.known_profiles import known_profiles


async def show_layouts(monitor: Monitor, request: control.ShowLayouts) -> control.Layouts:
    """Describe the layouts. It takes no lock, so it works during a repair. Raises InputError."""
    gpus = [find_gpu(name, monitor.gpus()) for name in request.gpus] or monitor.gpus()
    if up := [gpu for gpu in gpus if all(each.up for each in monitor.devices(gpu))]:
        await monitor.read_now(up)
    await monitor.refresh_owners()
    return control.Layouts(
        tuple(_shown(gpu, monitor.saved_setup(gpu), monitor.devices(gpu)) for gpu in gpus)
    )


def _shown(gpu: Gpu, setup: Setup | None, devices: Sequence[Device]) -> control.ShownGpu:
    state = "its layout cannot be read, which needs root"
    if setup:
        state = "no MIG" if setup.mig is None else f"MIG {'on' if setup.mig else 'off'}"
        if setup.mig != setup.mig_pending:
            means = "a reboot" if setup.traits.is_passthrough else "a reset"
            state += f", {'on' if setup.mig_pending else 'off'} after {means}"
    if not all(each.up for each in devices):
        state = f"down; last known: {state}" if setup else "down"
    if any(each.fenced for each in devices):
        state += ", fenced"
    by_start = {
        each.slice.placement.start: each for each in devices if each.slice and each.slice.placement
    }
    slices = tuple(_shown_slice(e, by_start.get(e.start)) for e in setup.instances) if setup else ()
    slots = 0
    if setup and setup.mig:
        sizes = [each.size for each in known_profiles(setup.traits.pci_device_id)]
        slots = max([*sizes, *(each.start + each.size for each in setup.instances)], default=0)
    whole = next((each for each in devices if each.slice is None), None)
    return control.ShownGpu(f"GPU {gpu.index}  {gpu.model}", state, slots, slices, _owners(whole))


def _shown_slice(instance: Instance, device: Device | None) -> control.ShownSlice:
    shortfall = device.slice.shortfall if device and device.slice else ""
    return control.ShownSlice(instance, _owners(device), shortfall)


def _owners(device: Device | None) -> tuple[str, ...]:
    if device is None:
        return ()
    if titles := tuple(dict.fromkeys(owner.title for owner in device.shown_owners)):
        return titles
    if device.allocated is None:
        return ("owner unknown",) if device.doubted_by else ()
    return ("allocated",) if device.allocated else ("free",)
