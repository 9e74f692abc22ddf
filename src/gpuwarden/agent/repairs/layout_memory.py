"""Keeps layouts.json, which has the layout that gpuwarden last applied to each GPU."""

import contextlib
import logging
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

import msgspec

from gpuwarden.base import state_files
from gpuwarden.base.errors import ActionError, InputError
from gpuwarden.base.threads import SerialIO
from gpuwarden.model.devices import Gpu
from gpuwarden.model.repairs import MIG_LAYOUT, Stage
from gpuwarden.model.setups import Setup
from gpuwarden.repair.apply_setup import read_setup
from gpuwarden.repair.context import Requester
from gpuwarden.repair.journal import IO_TIMEOUT
from gpuwarden.repair.layout_requests import parse_layout_or_mode
from gpuwarden.repair.procedure import ActiveRepair

log = logging.getLogger(__name__)

VERSION = 1
_LOSS = "no layout is put back after a reboot, until you apply it again"


class AppliedLayout(msgspec.Struct):
    # As `mig apply` takes it, or "on" for MIG without slices.
    layout: str
    # The last boot in which it was applied, or in which restoring it has ended.
    boot_id: str

    def __post_init__(self) -> None:
        try:
            parse_layout_or_mode(self.layout)
        except InputError as error:
            raise ValueError(error) from error


class StoredLayouts(msgspec.Struct):
    """The content of layouts.json. The GPUs are named by UUID."""

    version: int
    gpus: dict[str, AppliedLayout] = {}


def notation_of(setup: Setup) -> str:
    return ",".join(map(str, setup.instances)) or "on"


class LayoutMemory:
    """Records each new layout as an `Observer`, whether or not --restore-layout is on.

    Only `load` raises anything.
    """

    def __init__(self, path: Path, boot_id: str) -> None:
        self.path, self._boot_id, self._io = path, boot_id, SerialIO(IO_TIMEOUT)
        # By UUID, the layouts of an earlier boot that are still to be restored.
        self.due: dict[str, str] = {}

    async def load(self) -> None:
        """Find the layouts that are due in this boot. Raises OSError."""
        gpus = (await self._io.run(self._read)).gpus
        self.due = {uuid: e.layout for uuid, e in gpus.items() if e.boot_id != self._boot_id}

    async def before_plan(self, requester: Requester) -> None:
        pass

    async def after_restore(self, repair: ActiveRepair) -> None:
        entry = repair.entry
        has_changed = entry.procedure == MIG_LAYOUT and entry.stage is Stage.PARTITION
        if has_changed and not (entry.setups or repair.is_recovered):
            with contextlib.suppress(ActionError):
                setup = await read_setup(repair.context.driver, entry.gpus[0])
                # A mode that is only pending comes with an error, and is what the next boot brings.
                if not repair.errors or setup.mig != setup.mig_pending:
                    await self.record(entry.gpus[0], setup)

    async def record(self, gpu: Gpu, setup: Setup) -> None:
        """Take the setup that a layout change has left."""

        def change(gpus: dict[str, AppliedLayout]) -> None:
            if not setup.mig_pending:  # that needs no restoring
                gpus.pop(gpu.uuid, None)
            elif setup.mig:
                gpus[gpu.uuid] = AppliedLayout(notation_of(setup), self._boot_id)

        await self._update([gpu], change)

    async def end_restoring(self, done: Collection[Gpu]) -> None:
        """Keep these GPUs' layouts for the next boot, and leave them alone in this one."""

        def change(gpus: dict[str, AppliedLayout]) -> None:
            for uuid in gpus.keys() & {gpu.uuid for gpu in done}:
                gpus[uuid].boot_id = self._boot_id

        await self._update(done, change)

    async def _update(
        self, gpus: Collection[Gpu], change: Callable[[dict[str, AppliedLayout]], None]
    ) -> None:
        for gpu in gpus:
            self.due.pop(gpu.uuid, None)
        try:
            await self._io.run(partial(self._rewrite, change))
        except (OSError, ValueError) as error:
            cause = state_files.explain(error) if isinstance(error, OSError) else error
            log.error(
                "--restore-layout may use an old layout, as %s is not saved: %s", self.path, cause
            )

    def _rewrite(self, change: Callable[[dict[str, AppliedLayout]], None]) -> None:
        before = msgspec.json.encode(stored := self._read())
        change(stored.gpus)
        if (after := msgspec.json.encode(stored)) != before:
            state_files.write_atomically(self.path, after)

    def _read(self) -> StoredLayouts:
        return state_files.load(self.path, StoredLayouts, VERSION, _LOSS) or StoredLayouts(VERSION)
