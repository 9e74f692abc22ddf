"""Takes a GPU from whatever state it is in to a given setup. All of it raises ActionError."""

from collections.abc import Sequence

from gpuwarden.base.errors import ActionError
from gpuwarden.model import operations as op
from gpuwarden.model.devices import Gpu
from gpuwarden.model.setups import Instance, Setup
from gpuwarden.repair.context import Driver, RepairContext


class ModePendingError(ActionError):
    def __init__(self, on: bool, *, needs_reboot: bool) -> None:
        means = "a reboot, since this machine cannot reset the GPU" if needs_reboot else "a reset"
        super().__init__(f"MIG goes {'on' if on else 'off'} only with {means}")
        self.needs_reboot = needs_reboot


async def read_setup(driver: Driver, gpu: Gpu) -> Setup:
    return (await driver.do(op.ReadSetup(gpu))).setup


async def set_mode(context: RepairContext, gpu: Gpu, on: bool | None) -> None:
    """It may leave the monitor released."""
    driver = context.driver
    if on is None or (await read_setup(driver, gpu)).mig == on:
        return
    await set_layout(driver, gpu, ())
    answer = await driver.do(op.SetMigMode(gpu, on))
    if not (answer.is_active or answer.needs_reboot):
        # The driver resets the GPU for this, which our own hold on it is enough to prevent.
        await context.monitor.release()
        answer = await driver.do(op.SetMigMode(gpu, on))
    if not answer.is_active:
        raise ModePendingError(on, needs_reboot=answer.needs_reboot)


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
            # Where the driver chooses the places, a small one could be in a large one's way.
            for part in sorted(new.parts, key=lambda each: -each.size):
                await _step(driver, op.CreatePart(gpu, new.start, part), f"fill {new}")


async def set_part_modes(driver: Driver, gpu: Gpu, wanted: Sequence[Instance]) -> None:
    """Give each compute instance of the wanted slices its compute mode, where that is known."""
    if all(part.compute_mode is None for each in wanted for part in each.parts):
        return
    for old in (await read_setup(driver, gpu)).instances:
        for part, wish in (
            p for new in wanted if old.satisfies(new) for p in old.paired_parts(new)
        ):
            if wish.compute_mode is not None and part.compute_mode not in (None, wish.compute_mode):
                position = old.parts.index(part)
                change = op.SetPartComputeMode(gpu, old.start, position, wish.compute_mode)
                await _step(driver, change, f"set the compute mode of {old}")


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
