"""Sets the annotation that holds the node summary, and removes it once the option is off."""

import asyncio
import logging
import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from gpuwarden.base.backoff import Backoff
from gpuwarden.base.threads import in_thread
from gpuwarden.integrations import Context
from gpuwarden.integrations.kubernetes import api
from gpuwarden.integrations.kubernetes.node import path_of
from gpuwarden.integrations.kubernetes.settings import SUMMARY, SUMMARY_MANAGER, KubernetesSettings
from gpuwarden.model.output import Output

log = logging.getLogger(__name__)

RIGHTS = "patch on nodes/status"
FILE_TIMEOUT = 5.0
_FIRST_RETRY, _LONGEST_RETRY = 2.0, 300.0


async def annotate(client: api.Client, node: str, text: str | None) -> None:
    """Set or remove the summary. It goes through nodes/status, whose right allows no taint."""
    patch = {"metadata": {"annotations": {SUMMARY: text}}}
    await client.patch(f"{path_of(node)}/status", patch, fieldManager=SUMMARY_MANAGER)


@dataclass(eq=False)
class SummaryRemoval(Output):
    """Removes an earlier agent's summary, which would look silent. `marker` says there is one."""

    name = "node_summary"

    settings: KubernetesSettings
    context: Context
    marker: Path

    def start(self) -> None:
        self.context.tasks.supervise(self.name, self.run)

    async def run(self) -> None:
        backoff = Backoff(_FIRST_RETRY, _LONGEST_RETRY, jitter=0.2)
        while True:
            try:
                await self._remove()
                return
            except Exception as error:  # the client, the credentials or the disk
                if api.status_code(error) == api.FORBIDDEN:
                    break
                log.debug("cannot remove the node summary yet: %s", api.explain(error, RIGHTS))
            await asyncio.sleep(backoff.next())
        log.warning(
            "without %s, the old node summary stays and looks silent; run 'kubectl annotate node "
            "%s %s-', and delete %s",
            *(RIGHTS, self.settings.node, SUMMARY, self.marker),
        )

    async def _remove(self) -> None:
        if await in_thread(partial(os.path.lexists, self.marker), FILE_TIMEOUT):
            async with api.connect(self.settings.kubeconfig) as client:
                with api.ignoring(api.NOT_FOUND):
                    await annotate(client, self.settings.node, None)
            await in_thread(partial(self.marker.unlink, missing_ok=True), FILE_TIMEOUT)
