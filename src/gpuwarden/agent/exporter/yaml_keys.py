"""The keys of dcgm-exporter's YAML file, and the flags that they stand for."""

# In place of a flag: it asks for something that we lack, or it needs nothing.
IDLE, PLAIN = "idle", "plain"
FIELDS, OVERRIDES, GPUS, HPC_JOBS, LOG_LEVEL = "fields", "overrides", "gpus", "hpc-jobs", "level"

_OF_VERSION_1 = {
    "metrics.file": "collectors",
    "metrics.fields": FIELDS,
    "metrics.enableExporterMetrics": IDLE,
    "collection.interval": "collect-interval",
    "collection.watchGroups": IDLE,
    "collection.retention": IDLE,
}
_OF_VERSION_2 = {
    "metrics.name": PLAIN,
    "metrics.file": "collectors",
    "metrics.fields": FIELDS,
    "metrics.every": "collect-interval",
    "metrics.overrides": OVERRIDES,
    "metrics.entities.gpu": GPUS,
    "metrics.enrichment.kubernetes": "kubernetes",
    "metrics.enrichment.dra": "kubernetes-enable-dra",
    "metrics.enrichment.hpc_jobs": HPC_JOBS,
    "outputs.prometheus.type": PLAIN,
    "outputs.prometheus.schema": PLAIN,
    "outputs.prometheus.listen": "address",
    "sources.dcgm.hostengine": "remote-hostengine-info",
    "sources.dra.mode": PLAIN,
    "sources.kubernetes.pod_resources_socket": "pod-resources-kubelet-socket",
    "sources.kubernetes.virtual_gpus": "kubernetes-virtual-gpus",
    "sources.kubernetes.pod_uid": "kubernetes-enable-pod-uid",
    "sources.kubernetes.pod_labels.enabled": "kubernetes-enable-pod-labels",
    "sources.kubernetes.pod_labels.allow": "kubernetes-pod-label-allowlist-regex",
    "sources.hpc_jobs.mapping_dir": "hpc-job-mapping-dir",
    "server.web_config_file": "web-config-file",
    "server.systemd_socket": "web-systemd-socket",
    "observability.logs.format": "log-format",
    "observability.logs.level": LOG_LEVEL,
} | dict.fromkeys(
    (
        *("metrics.entities.switch", "metrics.entities.cpu", "metrics.enrichment.container"),
        *(f"sources.dcgm.{key}" for key in ("watch", "detect_bind_unbind", "cleanup_timeout")),
        *("sources.kubernetes.gpu_id_type", "sources.kubernetes.additional_resource_names"),
        *(f"sources.hpc_jobs.max_{key}" for key in ("file_bytes", "job_id_bytes", "jobs_per_file")),
        *("server.read_timeout", "server.write_timeout", "server.max_concurrent_scrapes"),
        *("server.profiling", "sources.container", "observability.metrics.enabled", "debug_dump"),
    ),
    IDLE,
)
ONLY_VALUES = {
    "outputs.prometheus.type": "prometheus",
    "outputs.prometheus.schema": "dcgm/v1",
    "sources.dra.mode": "kubernetes",
}
KEYS = {"1": _OF_VERSION_1, "2": _OF_VERSION_2}
