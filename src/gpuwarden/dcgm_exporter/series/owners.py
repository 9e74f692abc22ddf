"""Turns a device's owners into dcgm-exporter's labels."""

import re
from collections.abc import Collection, Iterator

from gpuwarden.dcgm_exporter.series.options import ExporterOptions
from gpuwarden.metrics.hardware import pods_of, with_jobs
from gpuwarden.model.owners import Labels, Owner
from gpuwarden.model.snapshot import Device

_OLD_NAMES = {"pod": "pod_name", "namespace": "pod_namespace", "container": "container_name"}
_RESERVED = {
    *("gpu", "UUID", "uuid", "pci_bus_id", "device", "modelName", "GPU_I_PROFILE", "GPU_I_ID"),
    *("err_code", "err_msg", "nvlink", "gpu_uuid", "model_name", "xid", "clock_event"),
    *("window_size_in_ms", "health_watch", "health_error_code", "peer_gpu", "link_status"),
    *("vgpu", "hpc_job", "pod_uid", "Hostname", "hostname", *_OLD_NAMES, *_OLD_NAMES.values()),
}


class OwnerLabels:
    """Builds the owners' labels. A pod's own label is renamed if its name is reserved or taken."""

    def __init__(self, options: ExporterOptions, taken: Collection[str]) -> None:
        self._options = options
        self._taken = _RESERVED.union(taken)

    def of_device(self, device: Device) -> list[Labels]:
        """List the labels of each series that a value of the whole device gets."""
        options, holders, pods = self._options, pods_of(device), list[Labels]()
        by_plugin = [each for each in holders if not _has_dra(each)]
        if options.with_replicas:
            pods += [self._labels(e, vgpu) for e in by_plugin for vgpu in e.replicas or ("",)]
        elif len(by_plugin) == 1:  # to name one of several would be a guess
            pods.append(self._labels(by_plugin[0]))
        if options.with_dra:
            pods += [self._labels(each) for each in holders if _has_dra(each)]
        return with_jobs(device, pods)

    def of_containers(self, device: Device) -> Iterator[tuple[Owner, Labels]]:
        """Yield each container with its labels, once, however many replicas it holds."""
        for owner in pods_of(device):
            if self._options.with_dra or not _has_dra(owner):
                yield owner, self._labels(owner, next(iter(owner.replicas), ""), with_uid=True)

    def _labels(self, owner: Owner, replica: str = "", *, with_uid: bool = False) -> Labels:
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


def _has_dra(owner: Owner) -> bool:
    return any(name == "dra_claim_name" for name, _ in owner.labels)
