"""The DCGM_FI_* and DCGM_EXP_* families, as dcgm-exporter serves them."""

import collections
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from gpuwarden.dcgm_exporter.series import derived
from gpuwarden.dcgm_exporter.series.error_classes import ERROR_CLASSES
from gpuwarden.dcgm_exporter.series.history import RecentHistory
from gpuwarden.dcgm_exporter.series.watches import WatchResult, evaluate_watches, watches_of_missing
from gpuwarden.metrics.hardware import DeviceLabeller, field_series, pods_of, with_jobs
from gpuwarden.model import catalogue
from gpuwarden.model.counters import Counter
from gpuwarden.model.field import FieldScope, Kind, PerLink
from gpuwarden.model.owners import PROCESS, Labels, Owner
from gpuwarden.model.snapshot import Device, Family, Series, Snapshot, SourceStatus
from gpuwarden.model.xids import XidRule

_LINK_STATES = (
    *("OK", "ChipsetNotSupported", "GPUNotSupported", "TopologyNotSupported"),
    *("DisabledByRegKey", "NotSupported"),
)
_MEMORY_USED = "DCGM_FI_DEV_FB_USED"
_OLD_NAMES = {"pod": "pod_name", "namespace": "pod_namespace", "container": "container_name"}
# A link has gpu_uuid and model_name instead.
_NOT_ON_LINKS = ("UUID", "uuid", "modelName")
_RESERVED = {
    *("gpu", "UUID", "uuid", "pci_bus_id", "device", "modelName", "GPU_I_PROFILE", "GPU_I_ID"),
    *("err_code", "err_msg", "nvlink", "gpu_uuid", "model_name", "xid", "clock_event"),
    *("window_size_in_ms", "health_watch", "health_error_code", "peer_gpu", "link_status"),
    *("health_error_severity", "health_error_category"),
    *("vgpu", "hpc_job", "pod_uid", "Hostname", "hostname", *_OLD_NAMES, *_OLD_NAMES.values()),
}


class ExporterOptions(Struct, frozen=True, kw_only=True):
    """What dcgm-exporter's flags say about labels, windows and /health."""

    host_name: str
    host_labels: tuple[str, ...]
    slices_replace_gpu: bool
    old_namespace: bool
    dashes_in_model: bool
    with_replicas: bool
    with_dra: bool
    with_pod_uid: bool
    with_containers: bool
    xid_window_ms: int
    clock_window_ms: int
    # Whether /health fails while there is no GPU to serve.
    requires_gpus: bool


@dataclass(frozen=True)
class ExporterSeries:
    """The `HardwareSeries` of `gpuwarden dcgm-exporter`."""

    options: ExporterOptions
    xid_rules: Mapping[int, XidRule]
    history: RecentHistory = field(
        default_factory=lambda: RecentHistory(time.time()), compare=False
    )

    def fields(self, counters: Sequence[Counter]) -> list[str]:
        plain = [each.field.name for each in counters if each.is_field]
        return plain + [name for e in counters for name in derived.FIELDS_OF.get(e.name, ())]

    def inherited_fields(self, counters: Sequence[Counter]) -> list[str]:
        return [*self.fields(counters), *catalogue.ACCOUNTING]

    def families(self, snapshot: Snapshot, counters: Sequence[Counter]) -> Iterator[Family]:
        self.history.take(snapshot.devices, time.time())
        builder = _SeriesBuilder(self, snapshot, counters)
        for each in sorted(counters, key=lambda each: not each.is_field):
            if each.kind is not Kind.LABEL and (each.is_field or each.name in derived.NAMES):
                yield Family(each.name, each.kind, each.help, builder.series(each))

    def host_labels_of(self, snapshot: Snapshot) -> Labels:
        return tuple((label, self.options.host_name) for label in self.options.host_labels)

    def liveness_problem(self, driver: SourceStatus, devices: Sequence[Device]) -> str | None:
        if self.options.requires_gpus and (driver.problem or not devices):
            return f"no GPU is served: {driver.problem or 'no device is selected'}"
        return None


class _SeriesBuilder:
    def __init__(
        self, mode: ExporterSeries, snapshot: Snapshot, counters: Sequence[Counter]
    ) -> None:
        self._node = snapshot.node
        self._options, self._history, self._xid_rules = mode.options, mode.history, mode.xid_rules
        host_labels = mode.options.host_labels
        self._labeller = DeviceLabeller(counters, host_labels, mode.options.host_name)
        label_names = [counter.name for counter in counters if counter.kind is Kind.LABEL]
        self._taken = _RESERVED.union(label_names, host_labels)
        by_gpu: dict[str, list[Device]] = collections.defaultdict(list)
        for device in snapshot.devices:
            by_gpu[device.key[0]].append(device)
        self._gpus = list(by_gpu.values())
        self._served = [each for parts in self._gpus for each in self._served_devices(parts)]
        self._labelled = [each for device in self._served for each in self._with_labels(device)]

    def series(self, counter: Counter) -> list[Series]:
        name = counter.name
        if name in (derived.HEALTH_STATUS, derived.PEERS):
            read = self._peers if name == derived.PEERS else self._health
            listed = [
                (labels + more, value)
                for parts in self._gpus
                for more, value in read(parts)
                for _, labels in self._with_labels(_as_gpu(parts[0]))
            ]
            return listed if name == derived.PEERS else [*listed, *self._health_of_missing()]
        if not counter.is_field:
            return [
                (labels + more, value)
                for device, labels in self._labelled
                for more, value in self._events(counter, device)
            ]
        if isinstance(counter.field.source, PerLink):
            return field_series(counter.field.name, self._of_links, self._xid_rules)
        if self._options.with_replicas and name in (catalogue.UTILISATION, _MEMORY_USED):
            return [each for device in self._served for each in self._use(counter, device)]
        return field_series(counter.field.name, self._labelled, self._xid_rules)

    @cached_property
    def _of_links(self) -> list[tuple[Device, Labels]]:
        """List each GPU once, also if it is partitioned, with the labels that its links share."""
        return [
            (device, tuple(each for each in labels if each[0] not in _NOT_ON_LINKS))
            for parts in self._gpus
            for device, labels in self._with_labels(_as_gpu(parts[0]))
        ]

    def _served_devices(self, parts: list[Device]) -> list[Device]:
        """Give slices their GPU's values. Under the selector f, they also replace the GPU."""
        gpus = [each for each in parts if not each.slice]
        slices = [_with_gpu_values(each, gpus) for each in parts if each.slice]
        return slices if slices and self._options.slices_replace_gpu else gpus + slices

    def _with_labels(self, device: Device) -> list[tuple[Device, Labels]]:
        """List the labels of each series that a value of the whole device gets."""
        holders, pods = pods_of(device), list[Labels]()
        by_plugin = [each for each in holders if not _has_dra(each)]
        if self._options.with_replicas:
            pods += [self._pod_labels(e, vgpu) for e in by_plugin for vgpu in e.replicas or ("",)]
        elif len(by_plugin) == 1:  # to name one of several would be a guess
            pods.append(self._pod_labels(by_plugin[0]))
        if self._options.with_dra:
            pods += [self._pod_labels(each) for each in holders if _has_dra(each)]
        labels = self._device_labels(device)
        owners = with_jobs(device, pods)
        if not pods:  # whose label `container` is taken
            owners += self._containers(device)
        return [(device, labels + owner) for owner in owners]

    def _containers(self, device: Device) -> list[Labels]:
        """List the labels of the further series for the host's containers on the device."""
        owners = device.host_owners if self._options.with_containers else ()
        found = {(label,) for each in owners for label in each.labels if label[0] == "container"}
        return with_jobs(device, sorted(found)) if found else []

    def _pod_labels(self, owner: Owner, replica: str = "", *, with_uid: bool = False) -> Labels:
        """Build a container's labels. A pod's own label is renamed if its name is taken."""
        renamed = _OLD_NAMES if self._options.old_namespace else {}
        labels = {
            renamed.get(name, name): value
            for name, value in owner.labels
            if not name.startswith("label_")
            and (name != "pod_uid" or with_uid or self._options.with_pod_uid)
        }
        for key, value in owner.pod_labels:
            label = plain = re.sub(r"[^A-Za-z0-9_]", "_", key)
            if label in self._taken or label in labels or re.match(r"[0-9]|__", label):
                label = plain = f"pod_label_{plain}"
            clashes = 0
            while label in labels or label in self._taken:
                clashes += 1
                label = f"{plain}_conflict{clashes}"
            labels[label] = value
        return (*labels.items(), ("vgpu", replica))

    def _device_labels(self, device: Device) -> Labels:
        labels = dict(self._labeller.labels(device))
        if self._options.dashes_in_model:
            labels["modelName"] = "-".join(labels["modelName"].split())
        if device.slice:
            labels["GPU_I_PROFILE"] = device.slice.dcgm_profile or device.slice.profile
        uuid = "uuid" if self._options.old_namespace else "UUID"
        return tuple((uuid if name == "UUID" else name, value) for name, value in labels.items())

    def _use(self, counter: Counter, device: Device) -> Iterator[Series]:
        """Yield the device's utilisation or used memory, and then each container's part of it."""
        if (whole := device.readings.number(counter.field.name)) is None:
            return
        users = [e for e in device.owners if e.source == PROCESS or "pod" in dict(e.labels)]
        parts: list[Series] = [((), whole)]
        for owner in (e for e in pods_of(device) if self._options.with_dra or not _has_dra(e)):
            # One series for each container, however many replicas it holds.
            pod = self._pod_labels(owner, next(iter(owner.replicas), ""), with_uid=True)
            if len(users) == 1:
                parts.append((pod, whole))
            elif counter.name == _MEMORY_USED and owner.memory is not None:
                parts.append((pod, owner.memory // 2**20))
            elif counter.name != _MEMORY_USED and owner.utilisation is not None:
                parts.append((pod, round(owner.utilisation * 100)))
        labels, jobs = self._device_labels(device), with_jobs(device, [])
        yield from ((labels + pod + job, value) for pod, value in parts for job in jobs)
        yield from ((labels + container, whole) for container in self._containers(device))

    def _health(self, parts: list[Device]) -> Iterator[Series]:
        window = self._options.xid_window_ms / 1000
        return map(_watch_series, evaluate_watches(parts, self._history, window, self._node.issues))

    def _health_of_missing(self) -> Iterator[Series]:
        """A GPU that NVML does not list has no index, so its bus id names it."""
        options = self._options
        for missing in self._node.missing:
            labels: Labels = (
                ("uuid" if options.old_namespace else "UUID", missing.gpu.uuid),
                ("pci_bus_id", missing.gpu.pci_bus_id),
                *((name, options.host_name) for name in options.host_labels),
            )
            for more, status in map(_watch_series, watches_of_missing(missing.issues)):
                yield labels + more, status

    def _peers(self, parts: list[Device]) -> Iterator[Series]:
        up = {each[0].gpu.index for each in self._gpus if each[0].up}
        peers = parts[0].board.values.get(derived.PEERS)
        for index, status in peers.items() if isinstance(peers, dict) else ():
            if index in up:
                name = _LINK_STATES[int(status)] if status < len(_LINK_STATES) else "Unknown"
                yield (("link_status", name), ("peer_gpu", str(index))), int(status)

    def _events(self, counter: Counter, device: Device) -> Iterator[Series]:
        """Yield the counts of XIDs or of clock events."""
        options, history, uuid = self._options, self._history, device.gpu.uuid
        name = counter.name
        window: Labels = ()
        counts: Mapping[str, int] | Mapping[int, int] = {}
        if name == derived.XID_TOTAL:
            counts = {each.code: each.count for each in device.xids}
        elif name == derived.XID_COUNT:
            window = (("window_size_in_ms", str(options.xid_window_ms)),)
            counts = history.xids(device, options.xid_window_ms / 1000)
            if not counts and device.up and catalogue.LAST_XID in device.readings.values:
                yield window, 0
        elif derived.CLOCK_REASONS not in device.board.values:
            return
        elif name == derived.CLOCK_COUNT:
            window = (("window_size_in_ms", str(options.clock_window_ms)),)
            counts = history.clock_events(uuid, options.clock_window_ms / 1000, counter.period)
        else:
            counts = history.clock_totals[uuid]
        label = "xid" if name in (derived.XID_COUNT, derived.XID_TOTAL) else "clock_event"
        for key, count in sorted(counts.items()):
            yield ((label, str(key)), *window), count


def _watch_series(result: WatchResult) -> Series:
    severity, category = ERROR_CLASSES[result.code]
    labels = (
        ("health_error_category", category),
        ("health_error_code", f"DCGM_FR_{result.code}"),
        ("health_error_severity", severity),
        ("health_watch", result.watch),
    )
    return labels, result.status


def _with_gpu_values(device: Device, gpus: list[Device]) -> Device:
    """Add the values and XIDs of its GPU to a slice's own."""
    values = {
        name: value
        for name, value in device.board.values.items()
        if (known := catalogue.FIELDS[name]).scope is FieldScope.BOARD and not known.is_profiled
    } | device.readings.values
    of_gpu = gpus[0].xids if gpus else device.xids_of_gpu
    counts, latest = collections.Counter[int](), {}
    for each in sorted((*of_gpu, *device.xids), key=lambda each: each.last):
        counts[each.code] += each.count
        latest[each.code], values[catalogue.LAST_XID] = each, each.code
    xids = tuple(replace(each, count=counts[code]) for code, each in latest.items())
    return replace(device, readings=replace(device.readings, values=values), xids=xids)


def _as_gpu(device: Device) -> Device:
    if not device.slice:
        return device
    return replace(device, slice=None, readings=device.board, owners=(), host_owners=())


def _has_dra(owner: Owner) -> bool:
    return any(name == "dra_claim_name" for name, _ in owner.labels)
