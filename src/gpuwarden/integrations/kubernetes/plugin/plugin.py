"""Follows the node's devices with one endpoint for each resource, and checks the MPS daemon."""

import asyncio
import logging
import os
import re
import time
from collections.abc import Sequence
from typing import NoReturn

from gpuwarden.base.programs import TooMuchOutputError, run_program
from gpuwarden.integrations import Context
from gpuwarden.integrations.kubernetes.plugin.endpoint import Endpoint
from gpuwarden.integrations.kubernetes.plugin.offers import LastVerdicts, offers_for
from gpuwarden.integrations.kubernetes.settings import PluginSettings, Sharing
from gpuwarden.model.output import Output
from gpuwarden.model.snapshot import Device, SourceStatus, next_status

log = logging.getLogger(__name__)
MPS_PERIOD = 2.0
MPS_TIMEOUT = 3.0


class DevicePlugin(Output):
    """Offers the healthy devices to the kubelet, and calls `changed` when its statuses do."""

    name = "device_plugin"
    hands_out_devices = True

    def __init__(self, settings: PluginSettings, context: Context) -> None:
        self._settings = settings
        self._context = context
        self._endpoints: dict[str, Endpoint] = {}
        self._verdicts = LastVerdicts()
        self._layout_problem = ""
        self._status: SourceStatus | None = None
        self._mps: SourceStatus | None = None

    def start(self) -> None:
        if self._settings.sharing is Sharing.MPS:
            self._context.tasks.supervise("mps", self._watch_mps, self._set_mps_problem)

    def statuses(self) -> list[SourceStatus]:
        found = [self._mps] if self._mps else []
        problems = [each.problem for each in self._endpoints.values() if each.problem is not None]
        if problems:
            self._status = next_status(self._status, self.name, max(problems), time.time())
            found.append(self._status)
        return found

    def devices_changed(self, devices: Sequence[Device]) -> None:
        settings, devices = self._settings, self._verdicts.apply(devices)
        if settings.sharing is Sharing.MPS and self._mps is None:
            return
        offers, problem = offers_for(devices, settings, self._mps.problem if self._mps else "")
        if problem and problem != self._layout_problem:
            log.warning("%s", problem)
        self._layout_problem = problem
        for resource in offers.keys() - self._endpoints.keys():
            self._endpoints[resource] = Endpoint(resource, settings, self._context.changed)
            self._context.tasks.supervise(self.name, self._endpoints[resource].run)
        # A resource that is gone stays, empty: the kubelet would keep a closed one for minutes.
        for resource, endpoint in self._endpoints.items():
            endpoint.offer(offers.get(resource, {}))

    def _set_mps_problem(self, problem: str) -> None:
        self._mps = next_status(self._mps, "mps", problem, time.time())

    async def _watch_mps(self) -> NoReturn:
        while True:
            problem, last = await _mps_problem(self._settings), self._mps
            self._set_mps_problem(problem)
            if last is None or last.problem != problem:
                self._context.changed()
            await asyncio.sleep(MPS_PERIOD)


async def _mps_problem(settings: PluginSettings) -> str:
    """Return why the MPS control daemon is unusable, or an empty text if it answers."""
    pipes = settings.mps_pipe_dir
    environ = os.environ | {"CUDA_MPS_PIPE_DIRECTORY": str(pipes)}
    question = b"get_default_active_thread_percentage\n"
    try:
        output = await run_program([settings.mps_control], environ, MPS_TIMEOUT, question)
    except (TimeoutError, TooMuchOutputError):
        return f"the MPS control daemon at {pipes} gives no answer in {MPS_TIMEOUT:g} s; restart it"
    except OSError as error:
        return f"cannot run {settings.mps_control}: {error.strerror}; give --mps-control its path"
    if output.status == 0 and re.match(r"\s*[0-9]", output.text):
        return ""
    return f"no MPS control daemon answers at {pipes}; start it, or correct --mps-pipe-dir"
