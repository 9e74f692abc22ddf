"""The keys of dcgm-exporter's YAML file, and the flags that they stand for."""

from functools import cache

# These stand in place of a flag. The user is told of an IGNORED key, but not of an ACCEPTED one.
IGNORED, ACCEPTED = "ignored", "accepted"
# These keys need more than a flag's text.
FIELDS, OVERRIDES, GPUS, HPC_JOBS, LOG_LEVEL = "fields", "overrides", "gpus", "hpc-jobs", "level"
# Stands for a key whose name the user chooses.
ANY_NAME = "*"
# A key with such a value counts as absent.
EMPTY: tuple[object, ...] = (None, "", [])

_OF_VERSION_1 = {
    "metrics.file": "collectors",
    "metrics.fields": FIELDS,
    "metrics.enableExporterMetrics": IGNORED,
    "collection.interval": "collect-interval",
    "collection.watchGroups": IGNORED,
    "collection.retention": IGNORED,
    "server.maxConcurrentScrapes": IGNORED,
}
_OF_VERSION_2 = {
    "metrics.name": ACCEPTED,
    "metrics.file": "collectors",
    "metrics.fields": FIELDS,
    "metrics.every": "collect-interval",
    "metrics.overrides": OVERRIDES,
    "metrics.entities.gpu": GPUS,
    "metrics.enrichment.kubernetes": "kubernetes",
    "metrics.enrichment.dra": "kubernetes-enable-dra",
    "metrics.enrichment.hpc_jobs": HPC_JOBS,
    "outputs.*.type": ACCEPTED,
    "outputs.*.schema": ACCEPTED,
    "outputs.*.listen": "address",
    "sources.dcgm.hostengine": "remote-hostengine-info",
    "sources.dra.mode": ACCEPTED,
    "sources.kubernetes.pod_resources_socket": "pod-resources-kubelet-socket",
    "sources.kubernetes.virtual_gpus": "kubernetes-virtual-gpus",
    "sources.kubernetes.pod_uid": "kubernetes-enable-pod-uid",
    "sources.kubernetes.pod_labels.enabled": "kubernetes-enable-pod-labels",
    "sources.kubernetes.pod_labels.allow": "kubernetes-pod-label-allowlist-regex",
    "sources.hpc_jobs.mapping_dir": "hpc-job-mapping-dir",
    "server.web_config_file": "web-config-file",
    "server.systemd_socket": "web-systemd-socket",
    "server.health_require_gpus": "health-require-gpus",
    "observability.logs.format": "log-format",
    "observability.logs.level": LOG_LEVEL,
} | dict.fromkeys(
    (
        *("metrics.entities.switch", "metrics.entities.cpu", "metrics.enrichment.container"),
        *("sources.dcgm.watch", "sources.dcgm.detect_bind_unbind"),
        *("sources.dcgm.cleanup_timeout", "sources.dcgm.embedded_log"),
        *("sources.kubernetes.gpu_id_type", "sources.kubernetes.additional_resource_names"),
        *(f"sources.hpc_jobs.max_{key}" for key in ("file_bytes", "job_id_bytes", "jobs_per_file")),
        *("server.read_timeout", "server.write_timeout", "server.max_concurrent_scrapes"),
        *("server.profiling", "sources.container", "observability.metrics.enabled", "debug_dump"),
    ),
    IGNORED,
)
ONLY_VALUES = {
    "outputs.*.type": "prometheus",
    "outputs.*.schema": "dcgm/v1",
    "sources.dra.mode": "kubernetes",
}
KEYS = {"1": _OF_VERSION_1, "2": _OF_VERSION_2}

_RETENTION = ("maxAge", "maxSamples")
_WATCH = ("max_keep_age", "max_keep_samples")
# The keys inside those above that hold a mapping, or a list of them.
_INNER_KEYS = {
    "metrics.fields": ("name", "prometheusType", "prometheus_type", "help"),
    "metrics.overrides": (
        *("name", "match", "every", "window"),
        *(f"sources.dcgm.watch.{key}" for key in _WATCH),
    ),
    "metrics.entities.gpu": ("policy", "gpus", "instances"),
    "metrics.entities.switch": ("indices", "links"),
    "metrics.entities.cpu": ("indices", "cores"),
    "collection.retention": _RETENTION,
    "collection.watchGroups": (
        *("name", "interval", "fields"),
        *(f"retention.{key}" for key in _RETENTION),
    ),
    "sources.dcgm.watch": _WATCH,
    "sources.dcgm.detect_bind_unbind": ("enabled", "every"),
    "sources.dcgm.embedded_log": ("level", "file"),
    "sources.container": ("runtime_socket",),
    "debug_dump": (
        *("enabled", "directory", "retention", "compression", "min_interval"),
        *("max_file_bytes", "max_total_bytes", "max_files"),
    ),
}


@cache
def known_below(version: str, prefix: str) -> frozenset[str]:
    """Name the keys of the mapping at `prefix`, which is empty or ends in a dot."""
    table = KEYS[version]
    paths = [*table, *(f"{key}.{inner}" for key in table for inner in _INNER_KEYS.get(key, ()))]
    return frozenset(
        path.removeprefix(prefix).partition(".")[0] for path in paths if path.startswith(prefix)
    )
