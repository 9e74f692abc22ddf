"""The DCGM_FI_* families: the interface for serving them, and gpuwarden's own way to do it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Protocol

from msgspec import Struct

from gpuwarden.model import catalogue
from gpuwarden.model.counters import Counter
from gpuwarden.model.field import Kind, Role
from gpuwarden.model.owners import Labels, Owner
from gpuwarden.model.snapshot import Device, Family, Series, Snapshot, SourceStatus
from gpuwarden.model.xids import XidRule, rule_for

# A device, with the labels of one of the series that each of its values gets.
LabelledDevice = tuple[Device, Labels]


class HardwareSeries(Protocol):
    """A way to serve the configured counters.

    The agent keeps the one that it started with, so any history in it outlasts a reload.
    """

    def fields(self, counters: Sequence[Counter]) -> list[str]:
        """Name the fields that the worker must read for these counters."""

    def inherited_fields(self, counters: Sequence[Counter]) -> list[str]:
        """Name the fields for which a slice is served its GPU's value."""

    def families(self, snapshot: Snapshot, counters: Sequence[Counter]) -> Iterable[Family]:
        """Build the families of these counters. The agent calls it once for each snapshot."""

    def host_labels_of(self, snapshot: Snapshot) -> Labels:
        """Give the labels that name the node, for series that are about no GPU."""

    def liveness_problem(self, driver: SourceStatus, devices: Sequence[Device]) -> str | None:
        """Give a reason for /health to fail, if there is one."""


class NativeSeries(Struct, frozen=True):
    """Serves each value once, on the device that it belongs to."""

    host_labels: tuple[str, ...]
    # Whether a device's series are repeated for each pod and job that holds it.
    owner_labels: bool
    xid_rules: dict[int, XidRule]

    def fields(self, counters: Sequence[Counter]) -> list[str]:
        return [counter.field.name for counter in counters if counter.is_field]

    def inherited_fields(self, counters: Sequence[Counter]) -> list[str]:
        return self.fields([counter for counter in counters if counter.kind is Kind.LABEL])

    def families(self, snapshot: Snapshot, counters: Sequence[Counter]) -> Iterator[Family]:
        labeller = DeviceLabeller(counters, self.host_labels, snapshot.node_name)
        labelled = [
            (device, labeller.labels(device) + owner)
            for device in snapshot.devices
            for owner in (_owner_labels(device) if self.owner_labels else [()])
        ]
        for each in counters:
            if each.kind is not Kind.LABEL and each.is_field:
                series = field_series(each.field.name, labelled, self.xid_rules)
                yield Family(each.name, each.kind, each.help, series)

    def host_labels_of(self, snapshot: Snapshot) -> Labels:
        return tuple((label, snapshot.node_name) for label in self.host_labels)

    def liveness_problem(self, driver: SourceStatus, devices: Sequence[Device]) -> None:
        return None


class DeviceLabeller:
    """Builds the labels that identify a device, with those of the counters of type label."""

    def __init__(
        self, counters: Iterable[Counter], host_labels: Sequence[str], node_name: str
    ) -> None:
        self._host_labels, self._node_name = host_labels, node_name
        self._label_fields = sorted(
            (counter.name, counter.field.name, counter.field.scope.covers(Role.SLICE))
            for counter in counters
            if counter.kind is Kind.LABEL and counter.is_field
        )

    def labels(self, device: Device) -> Labels:
        gpu, part = device.gpu, device.slice
        labels = [
            ("gpu", str(gpu.index)),
            ("UUID", gpu.uuid),
            ("pci_bus_id", gpu.pci_bus_id),
            # As in dcgm-exporter this is the index, though it looks like the device file.
            ("device", f"nvidia{gpu.index}"),
            ("modelName", gpu.model),
        ]
        if part:
            labels += [("GPU_I_PROFILE", part.profile), ("GPU_I_ID", str(part.instance_id))]
        labels += [(label, device.node_name or self._node_name) for label in self._host_labels]
        for name, field, slices_have_their_own in self._label_fields:
            readings = device.readings if slices_have_their_own else device.board
            labels.append((name, str(readings.values.get(field, ""))))
        return tuple(labels)


def pods_of(device: Device) -> list[Owner]:
    """List the containers of pods that hold the device."""
    return [each for each in device.owners if each.is_allocation and "pod" in dict(each.labels)]


def with_jobs(device: Device, pods: Sequence[Labels]) -> list[Labels]:
    """Pair each pod's labels with the label hpc_job of each job that holds the device."""
    holders = (dict(each.labels) for each in device.owners if each.is_allocation)
    jobs: list[Labels] = [(("hpc_job", each["job_id"]),) for each in holders if "job_id" in each]
    return [pod + job for pod in pods or [()] for job in jobs or [()]]


def field_series(
    field: str, labelled: Iterable[LabelledDevice], xid_rules: Mapping[int, XidRule]
) -> list[Series]:
    """Build the series of one field, for the devices that have a number for it."""
    series: list[Series] = []
    for device, labels in labelled:
        value = device.readings.values.get(field)
        if value is None or isinstance(value, str):
            continue
        if isinstance(value, dict):
            # dcgm-exporter names the GPU of a link with these two labels.
            gpu = (("gpu_uuid", device.gpu.uuid), ("model_name", device.gpu.model))
            series += [((*labels, ("nvlink", str(link)), *gpu), n) for link, n in value.items()]
        elif field == catalogue.LAST_XID and isinstance(value, int):
            error = (("err_code", str(value)), ("err_msg", rule_for(value, xid_rules).meaning))
            series.append((labels + error, value))
        else:
            series.append((labels, value))
    return series


def _owner_labels(device: Device) -> list[Labels]:
    return with_jobs(device, [pod.labels for pod in pods_of(device)])
