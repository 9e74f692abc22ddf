"""Looks for NVIDIA's DRA driver on this node."""

import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from gpuwarden.base.errors import ActionError
from gpuwarden.base.threads import in_thread
from gpuwarden.host.driver_users import NamedProcess
from gpuwarden.integrations import Context
from gpuwarden.integrations.kubernetes import resource_slices
from gpuwarden.integrations.kubernetes.connection import Connection
from gpuwarden.integrations.kubernetes.settings import KubernetesSettings
from gpuwarden.integrations.kubernetes.state import NVIDIA_DRA_DRIVER, KubernetesState
from gpuwarden.repair.clients import is_named

SEARCH_PERIOD = 30.0
_DRA_PROGRAM = "gpu-kubelet-plugin"
_IO_TIMEOUT = 5.0


@dataclass
class DraDriver:
    """Finds out whether NVIDIA's DRA driver runs on this node, and whether it manages MIG."""

    settings: KubernetesSettings
    state: Callable[[], KubernetesState | None]
    context: Context
    connection: Connection
    _was_found: bool = False
    _search_at: float = -math.inf

    async def is_present(self) -> bool:
        """Return whether there is any sign of the driver. The costly ones are seldom looked for."""
        if await self._kubelet_shows_it():
            return True
        if self.context.clock() >= self._search_at:
            self._was_found = await self._search()
            self._search_at = self.context.clock() + SEARCH_PERIOD
        return self._was_found

    async def _search(self) -> bool:
        try:
            if any(is_named(each, _DRA_PROGRAM) for each in await self.context.list_processes()):
                return True
        except ActionError:
            return True
        try:
            return await self._published_dynamic_mig() is not None
        except ActionError:
            return self._was_found

    async def guard_mig(self, processes: Sequence[NamedProcess]) -> None:
        """Raise ActionError if the driver creates and destroys slices itself, or might."""
        options = [e.settings for e in processes if is_named(e, _DRA_PROGRAM) and e.settings]
        manages_mig = any(re.search(r"DynamicMIG=(1|t)", each, re.I) for each in options)
        try:
            manages_mig |= bool(await self._published_dynamic_mig())
        except ActionError as error:
            if not options and await self._kubelet_shows_it():
                raise ActionError(f"the DRA driver here may manage MIG; {error}") from error
        if manages_mig:
            raise ActionError(
                "a DRA driver manages MIG on this node; leave its GPUs to that driver"
            )

    async def _kubelet_shows_it(self) -> bool:
        """Return whether the kubelet has the driver's devices or socket. In doubt it does."""
        state, socket = self.state(), self.settings.socket
        if state is None or socket is None:
            return False
        if state.listing and state.listing.dra_devices():
            return True
        path = socket.parent.parent / "plugins" / NVIDIA_DRA_DRIVER / "dra.sock"
        try:
            return await in_thread(partial(os.access, path, os.F_OK), _IO_TIMEOUT)
        except OSError:
            return True

    async def _published_dynamic_mig(self) -> bool | None:
        """Return whether the driver offers slices that do not exist yet. None without offers."""
        if self.state() is None:
            return None
        rights = "list on resourceslices"
        async with self.connection.session("finding that out", rights) as client:
            slices = await resource_slices.list_slices(
                client, self.settings.node, resource_slices.reduce_slice
            )
        return any(each.makes_slices for each in slices) if slices else None
