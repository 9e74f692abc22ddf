"""Publishes the node summary, for --node-summary."""

import asyncio
import logging
import math
import random
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from gpuwarden import __version__
from gpuwarden.base.threads import in_thread
from gpuwarden.integrations import Context
from gpuwarden.integrations.kubernetes import api
from gpuwarden.integrations.kubernetes.node_reports import NodeWriter
from gpuwarden.integrations.kubernetes.settings import KubernetesSettings
from gpuwarden.integrations.kubernetes.summary_annotation import FILE_TIMEOUT, RIGHTS, annotate
from gpuwarden.model.node_summary import VERSION, NodeSummary, summarise
from gpuwarden.model.snapshot import Family, Snapshot

log = logging.getLogger(__name__)

HEARTBEAT = 120
_JITTER = 0.2
# Every write goes to all that watch nodes. After a burst, a changing node gets one in each period.
BURST, PERIOD = 10, 15.0
# How long a new agent may take to judge its node, before it publishes what it has.
_FIRST_VERDICT_TIMEOUT = 10.0


class SummaryWriter(NodeWriter):
    """Writes the summary when it changes, as a heartbeat, and as the agent stops.

    The file `marker` tells a later agent that there is a summary to remove.
    """

    name, _rights = "node_summary", RIGHTS

    def __init__(
        self,
        settings: KubernetesSettings,
        context: Context,
        marker: Path | None,
        *,
        takes_requests: bool,
    ) -> None:
        super().__init__(settings, context)
        self._marker = marker
        self._blank = self._wanted = NodeSummary(
            version=VERSION,
            time=0,
            heartbeat_seconds=HEARTBEAT,
            agent_version=__version__,
            namespace=settings.namespace,
            takes_requests=takes_requests,
        )
        self._written: NodeSummary | None = None
        self._first_due = context.clock() + _FIRST_VERDICT_TIMEOUT
        self._next_beat = self._next_change = -math.inf
        self._is_stopping, self._has_stopped = False, asyncio.Event()

    def publish(self, snapshot: Snapshot, families: Sequence[Family]) -> None:
        if snapshot.devices and snapshot.node.healthy is not None:
            self._first_due = -math.inf
        self._has_work.set()

    async def flush(self) -> None:
        if self.status and self.status.up:
            self._is_stopping = True
            self._has_work.set()
            await self._has_stopped.wait()

    async def _until_due(self) -> None:
        while (rest := self._review() - self._context.clock()) > 0:
            await self._wait_for_work(rest)

    def _review(self) -> float:
        """Work out what to write. Return when to write it."""
        if self._is_stopping:
            self._wanted = replace(self._blank, stopped=True)
            return math.inf if self._wanted == self._written else -math.inf
        self._wanted = summarise(self._context.status(), self._blank)
        due = self._next_beat if self._wanted == self._written else self._next_change
        return max(due, self._first_due)

    async def _write(self, client: api.Client) -> None:
        wanted = self._wanted
        await self._mark()
        # A write that times out may still land, so the next one is due whatever it says.
        self._written = None
        text = msgspec.json.encode(replace(wanted, time=int(time.time()))).decode()
        await annotate(client, self._node, text)
        self._written, now = wanted, self._context.clock()
        self._next_beat = now + HEARTBEAT * random.uniform(1 - _JITTER, 1)
        self._next_change = max(self._next_change, now - (BURST - 1) * PERIOD) + PERIOD
        if wanted.stopped:
            self._has_stopped.set()

    async def _mark(self) -> None:
        marker, self._marker = self._marker, None
        try:
            if marker:
                await in_thread(partial(marker.touch, 0o644), FILE_TIMEOUT)
        except OSError as error:
            log.warning("cannot write %s (%s), so no agent will remove the summary", marker, error)
