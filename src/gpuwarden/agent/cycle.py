"""One cycle: from what the worker said to the page that is served."""

import time
from collections.abc import Iterator

from gpuwarden import __version__
from gpuwarden.agent import notices
from gpuwarden.agent.announcer import Announcer
from gpuwarden.agent.ledger import Ledger
from gpuwarden.agent.recall import Recall
from gpuwarden.agent.settings import Settings
from gpuwarden.metrics.own import Build
from gpuwarden.metrics.renderer import Renderer
from gpuwarden.model.page import Page
from gpuwarden.model.sample import Outage, Sample
from gpuwarden.model.snapshot import Snapshot, SourceStatus

# The supervisor speaks more often than this. Should it not, values must go all the same.
PAGE_LIFETIME = 10.0


class Cycle:
    def __init__(self, settings: Settings) -> None:
        simulated = settings.simulation is not None
        self._selector = settings.devices
        self._served = {counter.field.name: counter.name for counter in settings.counters}
        self._ledger = Ledger(
            settings.devices, Recall(settings.state_dir, settings.host_root, simulated=simulated)
        )
        self._renderer = Renderer(
            settings.counters,
            settings.node_name,
            settings.host_labels,
            Build(__version__, simulated),
        )
        self._announcer = Announcer()
        self._last_success: float | None = None
        # Neither up nor down: a source that is merely starting should page nobody.
        self._bare = self._renderer.render(Snapshot())
        self.page = Page(self._bare, self._bare, time.monotonic() + PAGE_LIFETIME, "starting")

    def take(self, message: Sample | Outage, restarts: int = 0, abandoned: int = 0) -> None:
        now = taken = time.monotonic()
        problem = ""
        if isinstance(message, Sample):
            taken = message.taken
            self._ledger.take(message)
            self._last_success = round(time.time() - (now - taken), 3)
        else:
            problem = message.reason
            self._ledger.withdraw("NVML is out of reach")
        nvml = SourceStatus(
            name="nvml",
            up=not problem,
            problem=problem,
            last_success=self._last_success,
            dropped=dict(self._ledger.dropped),
            restarts=restarts,
            abandoned_workers=abandoned,
        )
        snapshot = Snapshot(self._ledger.devices(), (nvml,))
        self.page = Page(
            self._renderer.render(snapshot), self._bare, taken + PAGE_LIFETIME, problem
        )
        self._announcer.announce(self._notices(snapshot, nvml), now, partial=not nvml.up)

    def _notices(self, snapshot: Snapshot, nvml: SourceStatus) -> Iterator[notices.Notice]:
        yield from notices.about_source(nvml)
        if nvml.up:
            yield from notices.about_gpus(self._ledger.records(), self._selector)
            yield from notices.about_devices(snapshot.devices, self._served)
        if nvml.up and self._ledger.complete:
            yield from notices.about_selection(snapshot.devices, self._selector)
