"""Turns a snapshot into families of series, and those into Prometheus's text format."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from gpuwarden.metrics import own
from gpuwarden.metrics.hardware import HardwareSeries
from gpuwarden.model.counters import Counter
from gpuwarden.model.owners import Labels, Owner
from gpuwarden.model.repairs import RepairProgress
from gpuwarden.model.snapshot import Device, DeviceKey, Family, MissingGpu, Series, Snapshot

_Subject = TypeVar("_Subject")
# How far the label sets may grow in number before those that have gone are dropped.
_LABEL_SLACK = 1.25


class _Labelled(Struct, frozen=True, gc=False):
    """The labels of a device and of each of its owners, and all that they were made from."""

    made_from: object
    labels: Labels
    owners: list[tuple[Owner, Labels]]


class Renderer:
    """Turns snapshots into families, for one set of counters."""

    def __init__(
        self, hardware: HardwareSeries, counters: Sequence[Counter], is_simulated: bool
    ) -> None:
        self._hardware, self._counters, self._is_simulated = hardware, counters, is_simulated
        self._labelled: dict[DeviceKey, _Labelled] = {}

    def families(self, snapshot: Snapshot) -> list[Family]:
        """Build the hardware's families and gpuwarden's own. Call it once for each snapshot."""
        return [*self._hardware.families(snapshot, self._counters), *self.own_families(snapshot)]

    def own_families(self, snapshot: Snapshot) -> list[Family]:
        """Build only the gpuwarden_* families."""
        node: Labels = (("node_name", snapshot.node_name),)
        earlier, self._labelled = self._labelled, {}
        devices, owners, repairs = [], [], snapshot.repairs
        for device in snapshot.devices:
            key = device.key
            self._labelled[key] = found = _label(device, snapshot.node_name, earlier.get(key))
            shown = _with_present_remedies(device, repairs) if device.issues and repairs else device
            devices.append((shown, found.labels))
            owners += found.owners
        xids = {labels: device.xids for device, labels in devices}
        for device, labels in devices:
            if device.xids_of_gpu:
                xids[(*labels[:2], *node)] = device.xids_of_gpu
        missing = [(each, (*_missing_labels(each), *node)) for each in snapshot.node.missing]
        xids |= {labels: each.xids for each, labels in missing}
        figures = [(device.figures, labels) for device, labels in devices if device.figures]
        unresolved = [(e, (("source", name), *node)) for name, e in snapshot.unresolved.items()]
        sources = [(e, (("source", e.name), *node)) for e in snapshot.sources if not e.declined]
        workers = [(source.worker, labels) for source, labels in sources if source.worker]
        gpus = [((e.gpu.uuid, repairs), labels) for e, labels in devices if repairs and not e.slice]
        of_devices = _families(own.DEVICE_METRICS, devices)
        return [
            *([_with_missing(each, missing) for each in of_devices] if missing else of_devices),
            *_families(own.FIGURE_METRICS, figures),
            *_families(own.NODE_METRICS, [(snapshot.node, node)]),
            *_families(own.XID_METRICS, [(each, labels) for labels, each in xids.items() if each]),
            *_families(own.OWNER_METRICS, owners),
            *_families(own.UNRESOLVED_METRICS, unresolved),
            *snapshot.families,
            *_families(own.REPAIR_METRICS, [(repairs, node)] if repairs else []),
            *_families(own.GPU_REPAIR_METRICS, gpus),
            *_families(own.SOURCE_METRICS, sources),
            *_families(own.WORKER_METRICS, workers),
            *_families(own.BUILD_METRICS, [(self._is_simulated, node)]),
        ]


def _label(device: Device, node_name: str, last: _Labelled | None) -> _Labelled:
    """Label a device and its owners. The `last` labels are quicker to compare than equal ones."""
    owners, node_name = device.owners + device.host_owners, device.node_name or node_name
    made_from = device.gpu, node_name, owners
    if last and last.made_from == made_from:
        return last
    gpu = (("gpu", str(device.gpu.index)), ("UUID", device.gpu.uuid))
    instance = (("GPU_I_ID", str(device.slice.instance_id)),) if device.slice else ()
    labels = (*gpu, *instance, ("node_name", node_name))
    of_owners = [(each, (*labels, ("source", each.source), *each.labels)) for each in owners]
    return _Labelled(made_from, labels, of_owners)


def _with_present_remedies(device: Device, repairs: RepairProgress) -> Device:
    issues = (repairs.with_present_remedy(device.gpu.uuid, each) for each in device.issues)
    return replace(device, issues=tuple(issues))


def _missing_labels(missing: MissingGpu) -> Labels:
    """A GPU that NVML does not list has no index, and often no UUID."""
    return ("UUID", missing.gpu.uuid), ("pci_bus_id", missing.gpu.pci_bus_id)


def _with_missing(family: Family, missing: Sequence[tuple[MissingGpu, Labels]]) -> Family:
    if (read := own.MISSING_GPU_VALUES.get(family.name)) is None:
        return family
    (added,) = _families([own.Metric(family.name, family.help, read)], missing)
    return family._replace(series=[*family.series, *added.series])


def _families(
    metrics: Iterable[own.Metric[_Subject]], subjects: Sequence[tuple[_Subject, Labels]]
) -> list[Family]:
    families = []
    for metric in metrics:
        series: list[Series] = []
        read = metric.read
        for subject, labels in subjects:
            if (found := read(subject)) is None:
                continue
            if isinstance(found, list):
                for more, value in found:
                    series.append((labels + more, value))
            else:
                series.append((labels, found))
        families.append(Family(metric.name, metric.kind, metric.help, series))
    return families


class TextWriter:
    """Writes page after page, and keeps the text of the families and labels, as most repeat."""

    def __init__(self) -> None:
        self._families: dict[str, tuple[Family, bytes]] = {}
        self._labels: dict[Labels, str] = {}
        self._max_labels = 0.0

    def write(self, families: Sequence[Family]) -> bytes:
        """Write the families that have series, in their order."""
        earlier, self._families = self._families, {}
        if is_afresh := len(self._labels) >= self._max_labels:
            earlier, self._labels = {}, {}
        # Many series share one tuple of labels, and its id is quicker to look up than its hash.
        by_id: dict[int, str] = {}
        parts = []
        for family in families:
            if family.series:
                written = earlier.get(family.name)
                if written is None or written[0] != family:
                    name, kind, help_text, series = family
                    # A copy, since the family's maker may change its list.
                    written = Family(name, kind, help_text, [*series]), self._text(family, by_id)
                self._families[family.name] = written
                parts.append(written[1])
        if is_afresh:
            self._max_labels = _LABEL_SLACK * len(self._labels)
        return b"".join(parts)

    def _text(self, family: Family, by_id: dict[int, str]) -> bytes:
        name, kind, help_text, series = family
        lines = [f"# HELP {name} {_escape(help_text)}\n# TYPE {name} {kind}\n"]
        for labels, value in series:
            if (text := by_id.get(id(labels))) is None:
                text = by_id[id(labels)] = self._labels.get(labels) or self._label_text(labels)
            lines.append(f"{name}{text} {value}\n")
        # A name from the command line can hold bytes that are not UTF-8.
        return "".join(lines).encode(errors="replace")

    def _label_text(self, labels: Labels) -> str:
        escaped = ((name, _escape(value).replace('"', r"\"")) for name, value in labels if value)
        pairs = [f'{name}="{value}"' for name, value in escaped]
        text = self._labels[labels] = f"{{{','.join(pairs)}}}"
        return text


def to_text(families: Sequence[Family]) -> bytes:
    """Write a single page."""
    return TextWriter().write(families)


def _escape(text: str) -> str:
    return text.replace("\\", r"\\").replace("\n", r"\n")
