"""The DCGM_FI_* and DCGM_EXP_* families, as dcgm-exporter has them."""

from collections import Counter as Tally
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from gpuwarden.dcgm_exporter import options
from gpuwarden.dcgm_exporter.options import ExporterOptions
from gpuwarden.dcgm_exporter.series import watches
from gpuwarden.dcgm_exporter.series.history import History
from gpuwarden.dcgm_exporter.series.owners import OwnerLabels
from gpuwarden.metrics.exposition import family, header, label_text
from gpuwarden.metrics.hardware import HardwareFamilies, job_labels, series_of
from gpuwarden.model import catalogue
from gpuwarden.model.counters import Counter
from gpuwarden.model.field import Kind, Scope
from gpuwarden.model.owners import KUBELET, PROCESS, Labels
from gpuwarden.model.snapshot import Device, Snapshot
from gpuwarden.model.xids import XidRule

_LINK_STATES = (
    *("OK", "ChipsetNotSupported", "GPUNotSupported", "TopologyNotSupported"),
    *("DisabledByRegKey", "NotSupported"),
)
_MEMORY_USED = "DCGM_FI_DEV_FB_USED"

_Rows = list[tuple[Device, str]]
_Series = Iterator[tuple[str, int | float]]


class ExporterFamilies(HardwareFamilies):
    def __init__(
        self,
        counters: Sequence[Counter],
        derived: Sequence[Counter],
        host_labels: Sequence[str],
        xid_rules: Mapping[int, XidRule],
        dialect: ExporterOptions,
        history: History,
    ) -> None:
        super().__init__(counters, host_labels, True, xid_rules)
        self._derived = [(e.name, header(e.name, e.kind, e.help)) for e in derived]
        self._dialect = dialect
        self._history = history
        labels = [counter.name for counter in counters if counter.kind is Kind.LABEL]
        self._owner = OwnerLabels(dialect, [*labels, *host_labels])

    def render(self, snapshot: Snapshot) -> str:
        by_gpu: dict[str, list[Device]] = defaultdict(list)
        for device in snapshot.devices:
            by_gpu[device.key[0]].append(device)
        shown = [each for parts in by_gpu.values() for each in self._shown(parts)]
        rows = [row for device in shown for row in self._rows(device)]
        text = "".join(
            family(head, name, self._of_field(name, field, shown, rows))
            for name, field, head in self._families
        )
        gpus = list(by_gpu.values())
        return text + "".join(
            family(head, name, self._of_derived(name, gpus, rows)) for name, head in self._derived
        )

    def _shown(self, parts: list[Device]) -> list[Device]:
        """Slices repeat their board's values. Under the selector f they stand in for it."""
        boards = [each for each in parts if not each.slice]
        slices = [_with_board(each, boards) for each in parts if each.slice]
        return slices if slices and self._dialect.slices_replace_gpu else boards + slices

    def _rows(self, device: Device) -> _Rows:
        own = self._labels(device, self._dialect.host_name)
        return [(device, label_text(own + owner)) for owner in self._owner.of(device)]

    def _labels(self, device: Device, node_name: str) -> Labels:
        labels = dict(super()._labels(device, node_name))
        if self._dialect.dashes_in_model:
            labels["modelName"] = "-".join(labels["modelName"].split())
        if device.slice:
            labels["GPU_I_PROFILE"] = device.slice.dcgm_profile or device.slice.profile
        uuid = "uuid" if self._dialect.old_namespace else "UUID"
        return tuple((uuid if name == "UUID" else name, value) for name, value in labels.items())

    def _of_field(self, name: str, field: str, shown: list[Device], rows: _Rows) -> _Series:
        if not (self._dialect.with_replicas and name in (catalogue.UTILISATION, _MEMORY_USED)):
            yield from series_of(field, rows, self._xid_rules)
            return
        for device in shown:
            whole = device.readings.values.get(field)
            if not isinstance(whole, int | float):
                continue
            labels = self._labels(device, self._dialect.host_name)
            for pod, value in (((), whole), *self._own_parts(name, device, whole)):
                for job in job_labels(device) or [()]:
                    yield label_text(labels + pod + job), value

    def _own_parts(
        self, name: str, device: Device, whole: float
    ) -> Iterator[tuple[Labels, int | float]]:
        users = [each for each in device.owners if each.source in (KUBELET, PROCESS)]
        for owner, labels in self._owner.of_sharers(device):
            if len(users) == 1:
                yield labels, whole
            elif name == _MEMORY_USED and owner.memory is not None:
                yield labels, owner.memory // 2**20
            elif name != _MEMORY_USED and owner.utilisation is not None:
                yield labels, round(owner.utilisation * 100)

    def _of_derived(self, name: str, gpus: list[list[Device]], rows: _Rows) -> _Series:
        if name in (options.HEALTH_STATUS, catalogue.PEERS):
            up = {parts[0].gpu.index for parts in gpus if parts[0].up}
            for parts in gpus:
                found = self._health(parts) if name != catalogue.PEERS else _peers(parts[0], up)
                for more, value in found:
                    for _, labels in self._rows(_as_board(parts)):
                        yield f"{labels},{label_text(more)}", value
            return
        for device, labels in rows:
            for more, value in self._events(name, device):
                yield f"{labels},{label_text(more)}", value

    def _health(self, parts: list[Device]) -> Iterator[tuple[Labels, int]]:
        for each in watches.judge(parts, self._history, self._dialect.xid_window_ms / 1000):
            code = f"DCGM_FR_{each.code}"
            yield (("health_error_code", code), ("health_watch", each.watch)), each.status

    def _events(self, name: str, device: Device) -> Iterator[tuple[Labels, int]]:
        dialect, history, uuid = self._dialect, self._history, device.gpu.uuid
        window: Labels = ()
        counts: Mapping[str, int] | Mapping[int, int] = {}
        if name == options.XID_TOTAL:
            counts = {each.code: each.count for each in device.xids}
        elif name == options.XID_COUNT:
            window = (("window_size_in_ms", str(dialect.xid_window_ms)),)
            counts = history.xids(device, dialect.xid_window_ms / 1000)
            if not counts and device.up and catalogue.LAST_XID in device.readings.values:
                yield window, 0
        elif options.CLOCK_REASONS not in device.board.values:
            return
        elif name == options.CLOCK_COUNT:
            window = (("window_size_in_ms", str(dialect.clock_window_ms)),)
            counts = history.clock_events(uuid, dialect.clock_window_ms / 1000)
        else:
            counts = history.clock_totals[uuid]
        label = "xid" if name in (options.XID_COUNT, options.XID_TOTAL) else "clock_event"
        for key, count in sorted(counts.items()):
            yield ((label, str(key)), *window), count


def _with_board(device: Device, boards: list[Device]) -> Device:
    values = {
        name: value
        for name, value in device.board.values.items()
        if (field := catalogue.FIELDS[name]).scope is Scope.BOARD and not field.is_profiled
    } | device.readings.values
    of_gpu = boards[0].xids if boards else device.xids_of_gpu
    counts, latest = Tally[int](), {}
    for each in sorted((*of_gpu, *device.xids), key=lambda each: each.last):
        counts[each.code] += each.count
        latest[each.code], values[catalogue.LAST_XID] = each, each.code
    xids = tuple(replace(each, count=counts[code]) for code, each in latest.items())
    return replace(device, readings=replace(device.readings, values=values), xids=xids)


def _as_board(parts: list[Device]) -> Device:
    first = parts[0]
    return replace(first, slice=None, readings=first.board, owners=()) if first.slice else first


def _peers(device: Device, up: set[int]) -> Iterator[tuple[Labels, int]]:
    peers = device.board.values.get(catalogue.PEERS)
    for index, status in peers.items() if isinstance(peers, dict) else ():
        if index in up:
            name = _LINK_STATES[int(status)] if status < len(_LINK_STATES) else "Unknown"
            yield (("link_status", name), ("peer_gpu", str(index))), int(status)
