"""The flags of dcgm-exporter that shape the series."""

from msgspec import Struct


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
    xid_window_ms: int
    clock_window_ms: int
    # Whether /health fails while there is no GPU to serve.
    requires_gpus: bool
