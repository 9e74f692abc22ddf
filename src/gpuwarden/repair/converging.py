"""Takes a GPU from whatever state it is in to a given setup. All of it raises ActionError."""

from collections.abc import Sequence

from gpuwarden.model import operations as op
from gpuwarden.model.devices import Gpu
from gpuwarden.model.errors import ActionError
from gpuwarden.model.setups import Instance, Setup
from gpuwarden.repair.ports import Driver, World


class ModePendingError(ActionError):
    pass


async def read_setup(driver: Driver, gpu: Gpu) -> Setup:
    return (await driver.do(op.ReadSetup(gpu))).setup


async def set_mode(world: World, gpu: Gpu, on: bool | None) -> None:
    """It may leave the monitor released."""
    driver = world.driver
    if on is None or (await read_setup(driver, gpu)).mig == on:
        return
    await set_layout(driver, gpu, ())
    if (await driver.do(op.SetMigMode(gpu, on))).is_active:
        return
    # The driver resets the GPU for this, which our own hold on it is enough to prevent.
    await world.monitor.release()
    if not (await driver.do(op.SetMigMode(gpu, on))).is_active:
        raise ModePendingError(f"MIG goes {'on' if on else 'off'} only with a reset")


async def set_layout(driver: Driver, gpu: Gpu, wanted: Sequence[Instance]) -> None:
    """Slices that are as wanted are left alone."""
    present = (await read_setup(driver, gpu)).instances
    for old in present:
        if not any(old.satisfies(new) for new in wanted):
            await _step(driver, op.DestroyInstance(gpu, old.start), f"destroy {old}")
    for new in wanted:
        if not any(old.satisfies(new) for old in present):
            creation = op.CreateInstance(gpu, new.profile_id, new.start, new.size)
            await _step(driver, creation, f"create {new}")
            for part in new.parts:
                await _step(driver, op.CreatePart(gpu, new.start, part), f"fill {new}")


async def set_settings(driver: Driver, gpu: Gpu, wanted: Setup) -> None:
    """Each is tried, even if another fails."""
    present, failures = await read_setup(driver, gpu), []
    changes: dict[str, op.Operation] = {}
    if wanted.persistence not in (None, present.persistence):
        changes["persistence mode"] = op.SetPersistence(gpu, bool(wanted.persistence))
    if wanted.compute_mode is not None and present.compute_mode not in (None, wanted.compute_mode):
        changes["compute mode"] = op.SetComputeMode(gpu, wanted.compute_mode)
    if wanted.power_limit is not None and wanted.power_limit != present.power_limit:
        changes["power limit"] = op.SetPowerLimit(gpu, wanted.power_limit)
    for name, change in changes.items():
        try:
            await _step(driver, change, f"set its {name}")
        except ActionError as error:
            failures.append(str(error))
    if failures:
        raise ActionError("; ".join(failures))


def has_layout(present: Setup, mig: bool | None, wanted: Sequence[Instance]) -> bool:
    pairs = zip(present.instances, wanted, strict=False)
    is_alike = len(present.instances) == len(wanted) and all(a.satisfies(b) for a, b in pairs)
    return is_alike and bool(present.mig) == bool(mig)


async def _step(driver: Driver, operation: op.Operation, what: str) -> None:
    try:
        await driver.do(operation)
    except ActionError as error:
        raise type(error)(f"cannot {what}: {error}") from error
