"""Connects the integrations that serve hardware other than GPUs to the cycle and to repairs."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from gpuwarden.agent.settings import Settings
from gpuwarden.base.tasks import Tasks
from gpuwarden.driver.process import Launcher
from gpuwarden.driver.supervisor import Supervisor
from gpuwarden.integrations import EntityIntegration
from gpuwarden.model.counters import Counter
from gpuwarden.model.diagnosis import Finding
from gpuwarden.model.field import Kind
from gpuwarden.model.output import Output
from gpuwarden.model.snapshot import Family, Snapshot, SourceStatus

if TYPE_CHECKING:
    from gpuwarden.agent.entity_feed import EntityFeed

# The versions and the GPUs' number. As labels, dcgm-exporter puts them on every entity.
_HOST_WIDE_FIELDS = (1, 2, 4, 5)


class Entities(Output):
    """Has a feed for each integration whose fields the counters have named."""

    name = "entities"

    def __init__(
        self,
        settings: Settings,
        launcher: Launcher,
        tasks: Tasks,
        changed: Callable[[], None],
        clock: Callable[[], float],
    ) -> None:
        self._settings, self._launcher, self._tasks = settings, launcher, tasks
        self._changed, self._clock = changed, clock
        self.feeds: dict[str, EntityFeed] = {}
        self._counters: Sequence[Counter] = settings.counters
        self._host_wide: dict[str, str] = {}
        self._has_started = False
        # Whether a repair has the driver closed, for a source that a reload starts meanwhile.
        self.is_held = False

    @property
    def supervisors(self) -> list[Supervisor]:
        return [found for each in self.feeds.values() if (found := each.source.supervisor)]

    def keep_reading(self) -> None:
        """Start the sources that the counters need, now and after each reload."""
        if not self._has_started:
            self._has_started = True
            self.choose(self._counters)

    def choose(self, counters: Sequence[Counter]) -> None:
        self._counters = counters
        for each in self._settings.integrations if self._has_started else ():
            if isinstance(each, EntityIntegration):
                with self._tasks.isolated(each.source_name, "choose"):
                    self._choose_for(each)

    def statuses(self) -> list[SourceStatus]:
        return [status for each in self.feeds.values() if (status := each.status)]

    def families(self, snapshot: Snapshot) -> list[Family]:
        found: list[Family] = []
        for name, feed in self.feeds.items():
            with self._tasks.isolated(name, "families"):
                host = self._settings.hardware.host_labels_of(snapshot)
                found += feed.families((*host, *self._host_wide_labels(snapshot)))
        return found

    async def findings(self) -> Iterable[Finding]:
        """Explain the absent values. An agent for one command reads them only for this."""
        self.keep_reading()
        return [finding for each in list(self.feeds.values()) for finding in await each.findings()]

    def _choose_for(self, integration: EntityIntegration) -> None:
        name = integration.source_name
        chosen = [each for each in self._counters if integration.field(each.name)]
        if chosen and name not in self.feeds:
            from gpuwarden.agent.entity_feed import EntityFeed

            feed = EntityFeed(
                integration, self._settings, self._launcher, self._changed, self._clock
            )
            self.feeds[name] = feed
            if self.is_held and feed.source.supervisor:
                feed.source.supervisor.hold()
            self._tasks.supervise(name, feed.source.run, feed.withdraw)
        if name in self.feeds:
            self.feeds[name].choose(chosen)

    def _host_wide_labels(self, snapshot: Snapshot) -> list[tuple[str, str]]:
        """Keep the last known values, so that a fault of the GPUs renames no other series."""
        labels = (each for each in self._counters if each.kind is Kind.LABEL and each.is_field)
        fields = {e.name: e.field.name for e in labels if e.field.id in _HOST_WIDE_FIELDS}
        for name, field in fields.items():
            values = (each.board.values.get(field) for each in snapshot.devices)
            if (value := next(filter(None, values), None)) is not None:
                self._host_wide[name] = str(value)
        return [(name, self._host_wide.get(name, "")) for name in sorted(fields)]
