"""One cycle: from what the worker and the scheduler said to the page that is served."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from gpuwarden import __version__
from gpuwarden.agent import liveness, notices
from gpuwarden.agent.condition_log import ConditionLog
from gpuwarden.agent.settings import Settings
from gpuwarden.driver.gpu_table import GpuTable
from gpuwarden.driver.known_gpus import KnownGpus
from gpuwarden.health.service import HealthService, HealthSettings
from gpuwarden.host import procfs
from gpuwarden.host.device_files import DeviceFiles
from gpuwarden.host.processes import HostProcesses
from gpuwarden.integrations.kubernetes.node_names import named_after_pods
from gpuwarden.integrations.kubernetes.resolver import listing_expires
from gpuwarden.integrations.slurm.metrics import slurm_families
from gpuwarden.integrations.slurm.observed_use import ObservedUse
from gpuwarden.metrics.exposition import to_text
from gpuwarden.metrics.own import Build
from gpuwarden.metrics.renderer import Renderer
from gpuwarden.model.health import Check
from gpuwarden.model.page import Body, Page
from gpuwarden.model.repairs import RepairProgress
from gpuwarden.model.sample import Events, Message, Outage, Sample
from gpuwarden.model.snapshot import Device, Snapshot, SourceStatus, WorkerCounts, status_after
from gpuwarden.model.units import Drop
from gpuwarden.owners.allocations import Allocations
from gpuwarden.owners.inventory import Inventory
from gpuwarden.owners.merge import Schedulers, attribute, build_resolvers
from gpuwarden.owners.origins import Origins, OriginTable
from gpuwarden.owners.resolver import ProcessView, Resolver

# The supervisor speaks more often than this. Should it not, values must go all the same.
PAGE_LIFETIME = 10.0
_NO_SCHEDULER = Schedulers()
# What a reset may take besides nvidia-smi, with the driver released.
_RELEASE_ALLOWANCE = 120.0


class Observation(NamedTuple):
    """The hardware at one moment. Later samples do not change it."""

    inventory: Inventory
    sight: ProcessView
    # NVML, or DCGM where that is the only source.
    driver: SourceStatus
    expires: float
    # When to look again, should no sample come first.
    review_at: float
    # The UUIDs of the GPUs whose last reading may have missed a slice.
    partly_read: frozenset[str]

    @property
    def read_until(self) -> float:
        return max((device.read_until for device in self.inventory.devices), default=0.0)


class Cycle:
    def __init__(
        self,
        settings: Settings,
        checks: Sequence[Check],
        drop_baseline: Callable[[str, int | None], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        simulated = settings.simulation is not None
        self.processes = HostProcesses(settings.host_root, simulated=simulated)
        self.health = HealthService(_health_settings(settings), checks, clock)
        self._clock = clock
        self._selector = settings.devices
        self.known_gpus = _known_gpus(settings)
        self._device_files = DeviceFiles((settings.simulation or Path("/")) / "dev")
        self._gpu_table = GpuTable(settings.devices, self.known_gpus, self._device_files)
        self._allocations = Allocations(drop_baseline)
        self._serve(settings)
        # Other counters, and when the worker was told of them.
        self._awaited: tuple[Settings, float] | None = None
        self._condition_log = ConditionLog()
        # Adds DCGM's values to the devices, given whether NVML's lists of processes are whole.
        self.profile: Callable[[Sequence[Device], bool], tuple[Device, ...]] | None = None
        # Marks the sources whose tasks have failed as down.
        self.with_failures: Callable[[Iterable[SourceStatus]], tuple[SourceStatus, ...]] = tuple
        self.driver_name = "dcgm" if settings.dcgm_only else "nvml"
        self._driver = SourceStatus(self.driver_name, False, "starting", None)
        self._expires = clock() + PAGE_LIFETIME
        self.origins = OriginTable(self.processes)
        self._sightings = ObservedUse()
        # Those of the last page.
        self.resolvers: Sequence[Resolver] = ()
        self._is_released = False
        self._release_ends = math.inf
        self._revoked = ""
        self.repairs = RepairProgress()
        # Neither up nor down: a source that is merely starting should page nobody.
        self.snapshot = Snapshot(settings.node_name)
        self._bare_pages: dict[str, Body] = {}
        bare = self._bare_page(settings.node_name)
        self.page = Page(bare, bare, self._expires, "starting")

    async def load(self) -> None:
        """Read what an earlier agent has stored. What cannot be read now is tried again later."""
        await asyncio.gather(self.health.load(), self.known_gpus.load())

    def serve_once_read(self, settings: Settings) -> None:
        """Any sooner, series would lack a new label for a cycle and so change twice."""
        self._awaited = (settings, self._clock())

    def take(
        self, message: Message, origins: Origins = None, restarts: int = 0, abandoned: int = 0
    ) -> None:
        if isinstance(message, Events):
            self.health.take_events(message)
            return
        now = taken = self._clock()
        name, wall_offset = self._driver.name, time.time() - now
        if not self.settings.dcgm_only:
            self._revoked = liveness.revoked_access(self._device_files, message)
        message = self._with_release_limit(message, now)
        if isinstance(message, Sample):
            taken = message.taken
            self._gpu_table.take(message, wall_offset)
            self.origins.take(message, origins)
            for report in message.reports:
                if self._awaited and report.began > self._awaited[1]:
                    self._serve(self._awaited[0])
                    self._awaited = None
                if report.setup:
                    self.health.tracker.note_setup(report.gpu.uuid, report.setup)
        else:
            self._gpu_table.withdraw(
                f"{name.upper()} is out of reach", is_release=message.is_release
            )
        self._is_released = not isinstance(message, Sample) and message.is_release
        counts = WorkerCounts(dict(self._gpu_table.dropped), restarts, abandoned)
        if self.settings.dcgm_only:
            counts = replace(counts, reasons=tuple(Drop))
        status = status_after(self._driver, name, message, taken + wall_offset)
        self._driver = replace(status, worker=counts)
        self._expires = taken + PAGE_LIFETIME

    def observe(self) -> Observation:
        review_at = self._gpu_table.expire(self._clock())
        self.health.take_gpus(self._gpu_table.states(), complete=self._gpu_table.complete)
        devices = tuple(map(self.health.tracker.with_health, self._gpu_table.devices()))
        gpus = [record.gpu for record in self._gpu_table.records()]
        origins = self.origins.by_pid()
        # A process of a pod shows that NVML's lists reach beyond our own container.
        whole = self.processes.sees_all or any(each.pod_uid for each in origins.values())
        if self.profile:
            devices = self.profile(devices, whole)
        return Observation(
            Inventory(devices, gpus, self._selector),
            ProcessView(origins, whole and self.origins.is_complete),
            self._driver,
            self._expires,
            review_at,
            frozenset(e.gpu.uuid for e in self._gpu_table.records() if e.report.layout_problem),
        )

    def known_uuids(self) -> set[str]:
        """Of the watched GPUs, whether they answer or not."""
        gpus = (record.gpu for record in self._gpu_table.records())
        return {gpu.uuid for gpu in gpus if gpu.uuid and self._selector.concerns(gpu)}

    def publish(
        self,
        seen: Observation,
        said: Schedulers = _NO_SCHEDULER,
        sources: Sequence[SourceStatus] = (),
    ) -> float:
        """Returns when to publish again at the latest."""
        now = self._clock()
        # The driver tells of its own failures, and is up again with its next values.
        _, *others = self.with_failures((seen.driver, *sources, *self.health.statuses()))
        snapshot = self._snapshot(seen, said, (seen.driver, *others), now)
        self.snapshot = snapshot = replace(snapshot, repairs=self.repairs)
        families = self._renderer.families(snapshot)
        bare = self._bare_page(snapshot.node_name)
        # A reset must not make Kubernetes take the agent's pod for broken.
        not_ready = "" if self._is_released else seen.driver.problem
        lack = self.settings.hardware.liveness_problem(seen.driver, snapshot.devices) or ""
        # A restart in the middle of a repair would interrupt it.
        is_repairing = self._is_released or self.repairs.stages
        not_live = "" if is_repairing else self._revoked or lack
        self.page = Page(Body(to_text(families)), bare, seen.expires, not_ready, not_live)
        self._condition_log.announce(self._notices(snapshot, seen), now, partial=not seen.driver.up)
        owners_expire = listing_expires(said.kubernetes) if said.kubernetes else math.inf
        return min(seen.review_at, owners_expire if owners_expire > now else math.inf)

    def show_failures(self) -> None:
        """Name the failed tasks on the page that is served once the last one has expired."""
        failed = Snapshot(self.snapshot.node_name, sources=self.with_failures(()))
        self.page = replace(self.page, fallback=Body(to_text(self._renderer.own_families(failed))))

    def stall(self) -> str:
        """Why the last page no longer holds, if so."""
        return "the last cycle is too old" if self._clock() > self.page.expires else ""

    def notices_about_gpus(self) -> Iterator[notices.Notice]:
        last_xid = self.health.tracker.last_xid
        yield from notices.about_gpus(self._gpu_table.records(), self._selector, last_xid)
        if self._gpu_table.complete:
            yield from notices.about_selection(self.snapshot.devices, self._selector)

    def _with_release_limit(self, message: Sample | Outage, now: float) -> Sample | Outage:
        """Turn a release that outlasts any reset into an outage."""
        if isinstance(message, Sample) or not message.is_release:
            self._release_ends = math.inf
            return message
        longest = self.settings.repair.smi_timeout + _RELEASE_ALLOWANCE
        self._release_ends = min(self._release_ends, now + longest)
        if now <= self._release_ends:
            return message
        return Outage(f"a repair has kept the driver released for over {longest:g} s; see the log")

    def _serve(self, settings: Settings) -> None:
        self.settings = settings
        self._served = {each.field.name: each.name for each in settings.counters if each.is_field}
        build = Build(__version__, settings.simulation is not None)
        self._renderer = Renderer(settings.hardware, settings.counters, build)

    def _bare_page(self, node_name: str) -> Body:
        """Give the metrics without any device or source."""
        if node_name not in self._bare_pages:
            families = self._renderer.own_families(Snapshot(node_name))
            self._bare_pages = {node_name: Body(to_text(families))}
        return self._bare_pages[node_name]

    def _snapshot(
        self, seen: Observation, said: Schedulers, sources: tuple[SourceStatus, ...], now: float
    ) -> Snapshot:
        settings = self.settings
        name = said.slurm.node if said.slurm and not settings.node_name_is_given else None
        if said == _NO_SCHEDULER:
            self.resolvers = ()
            return Snapshot(settings.node_name, tuple(seen.inventory.devices), sources)
        self.resolvers = resolvers = build_resolvers(
            seen.inventory, said, seen.sight, now, self._sightings
        )
        owned = attribute(seen.inventory, resolvers, seen.sight)
        self._sightings = owned.sightings
        devices = self._allocations.advance(owned, now, seen.partly_read)
        if settings.node_name_from_pod:
            devices, pod = named_after_pods(devices, owned.pods)
            name = pod or name
        name = name or settings.node_name
        families = slurm_families(owned.slurm, name) if owned.slurm else ()
        return Snapshot(name, devices, sources, owned.unresolved, owned.slurm, families=families)

    def _notices(self, snapshot: Snapshot, seen: Observation) -> Iterator[notices.Notice]:
        for source in snapshot.sources:
            yield from notices.about_source(source)
        if self._revoked:
            yield notices.Notice(("device files",), logging.ERROR, self._revoked)
        yield from notices.about_health(snapshot.devices)
        if seen.driver.up:
            yield from self.notices_about_gpus()
            yield from notices.about_devices(snapshot.devices, self._served)
            if not self.settings.dcgm_only:
                yield from notices.about_rights(snapshot.devices)
        if seen.driver.up and self._gpu_table.complete:
            yield from notices.about_claims(snapshot, can_look_up=self.processes.can_look_up)
            yield from notices.about_slurm(snapshot.slurm)


def _health_settings(settings: Settings) -> HealthSettings:
    # The boot id is the same in every container.
    boot_id = procfs.boot_id(settings.host_root) or procfs.boot_id(Path("/")) or ""
    # A real kernel's XIDs are not a simulated GPU's.
    reads_log = settings.kernel_log and settings.driver_root == settings.host_root
    return HealthSettings(
        file=settings.state_file("health"),
        boot_id=f"{boot_id} {settings.simulation}" if settings.simulation else boot_id,
        xid_rules=settings.xid_rules,
        selector=settings.devices,
        kernel_log_root=settings.host_root if reads_log else None,
        read_only=settings.read_only,
    )


def _known_gpus(settings: Settings) -> KnownGpus:
    # A simulated node must not overwrite what a real agent remembers.
    folder = settings.state_dir / "simulated" if settings.simulation else settings.state_dir
    boot_id = procfs.boot_id(settings.host_root)
    return KnownGpus(folder, boot_id, settings.driver_root, read_only=settings.read_only)
