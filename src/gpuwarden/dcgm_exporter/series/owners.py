"""Owners as dcgm-exporter's labels."""

import re
from collections.abc import Collection, Iterator

from gpuwarden.dcgm_exporter.options import ExporterOptions
from gpuwarden.metrics.hardware import job_labels
from gpuwarden.model.owners import KUBELET, Labels, Owner
from gpuwarden.model.snapshot import Device

_OLD_NAMES = {"pod": "pod_name", "namespace": "pod_namespace", "container": "container_name"}
_RESERVED = {
    *("gpu", "UUID", "uuid", "pci_bus_id", "device", "modelName", "GPU_I_PROFILE", "GPU_I_ID"),
    *("err_code", "err_msg", "nvlink", "gpu_uuid", "model_name", "xid", "clock_event"),
    *("window_size_in_ms", "health_watch", "health_error_code", "peer_gpu", "link_status"),
    *("vgpu", "hpc_job", "pod_uid", "Hostname", "hostname", *_OLD_NAMES, *_OLD_NAMES.values()),
}


class OwnerLabels:
    """`taken` are the further labels of a series."""

    def __init__(self, dialect: ExporterOptions, taken: Collection[str]) -> None:
        self._dialect = dialect
        self._taken = _RESERVED.union(taken)

    def of(self, device: Device) -> list[Labels]:
        """One for each series that a value of the whole device gets."""
        dialect, pods = self._dialect, list[Labels]()
        plugins = [each for each in _pods(device) if not _has_dra(each)]
        if dialect.with_replicas:
            pods += [self._labels(e, vgpu) for e in plugins for vgpu in e.replicas or ("",)]
        elif len(plugins) == 1:  # to name one of several would be a guess
            pods.append(self._labels(plugins[0]))
        if dialect.with_dra:
            pods += [self._labels(each) for each in _pods(device) if _has_dra(each)]
        return [pod + job for pod in pods or [()] for job in job_labels(device) or [()]]

    def of_sharers(self, device: Device) -> Iterator[tuple[Owner, Labels]]:
        """For a figure of a container's own, which must come once however many replicas it has."""
        for owner in _pods(device):
            if self._dialect.with_dra or not _has_dra(owner):
                yield owner, self._labels(owner, next(iter(owner.replicas), ""), with_uid=True)

    def _labels(self, owner: Owner, replica: str = "", *, with_uid: bool = False) -> Labels:
        renamed = _OLD_NAMES if self._dialect.old_namespace else {}
        labels = {
            renamed.get(name, name): value
            for name, value in owner.labels
            if not name.startswith("label_")
            and (name != "pod_uid" or with_uid or self._dialect.with_pod_uid)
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


def _pods(device: Device) -> list[Owner]:
    return [owner for owner in device.owners if owner.source == KUBELET]


def _has_dra(owner: Owner) -> bool:
    return any(name == "dra_claim_name" for name, _ in owner.labels)
