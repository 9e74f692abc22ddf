"""The keys of dcgm-exporter's YAML file, and the flags that they stand for."""

from collections.abc import Collection, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from gpuwarden.base.errors import InputError, did_you_mean
from gpuwarden.base.text import quoted
from gpuwarden.dcgm_exporter.flags import may_be_security_setting

# These stand in place of a flag. The user is told of an IGNORED key, but not of an ACCEPTED one.
IGNORED, ACCEPTED = "ignored", "accepted"
# These keys need more than a flag's text.
FIELDS, OVERRIDES, GPUS, HPC_JOBS, LOG_LEVEL = "fields", "overrides", "gpus", "hpc-jobs", "level"
WATCH_GROUPS = "watch-groups"
# Stands for a key whose name the user chooses.
ANY_NAME = "*"
# A key with such a value counts as absent.
EMPTY: tuple[object, ...] = (None, "", [])
# Each unknown key costs a search for the most similar known one.
_MAX_UNKNOWN = 100
_MAX_NAMES = 1000

_OF_VERSION_1 = {
    "metrics.file": "collectors",
    "metrics.fields": FIELDS,
    "metrics.enableExporterMetrics": IGNORED,
    "collection.interval": "collect-interval",
    "collection.watchGroups": WATCH_GROUPS,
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
    "metrics.entities.switch": "switch-devices",
    "metrics.entities.cpu": "cpu-devices",
    "metrics.enrichment.kubernetes": "kubernetes",
    "metrics.enrichment.dra": "kubernetes-enable-dra",
    "metrics.enrichment.hpc_jobs": HPC_JOBS,
    "metrics.enrichment.container": "container-labels",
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
    "sources.container.runtime_socket": "container-runtime-socket",
    "sources.hpc_jobs.mapping_dir": "hpc-job-mapping-dir",
    "server.web_config_file": "web-config-file",
    "server.systemd_socket": "web-systemd-socket",
    "server.health_require_gpus": "health-require-gpus",
    "observability.logs.format": "log-format",
    "observability.logs.level": LOG_LEVEL,
} | dict.fromkeys(
    (
        *("sources.dcgm.watch", "sources.dcgm.detect_bind_unbind"),
        *("sources.dcgm.cleanup_timeout", "sources.dcgm.embedded_log"),
        *("sources.kubernetes.gpu_id_type", "sources.kubernetes.additional_resource_names"),
        *(f"sources.hpc_jobs.max_{key}" for key in ("file_bytes", "job_id_bytes", "jobs_per_file")),
        *("server.read_timeout", "server.write_timeout", "server.max_concurrent_scrapes"),
        *("server.profiling", "observability.metrics.enabled", "debug_dump"),
    ),
    IGNORED,
)
ONLY_VALUES = {
    "outputs.*.type": "prometheus",
    "outputs.*.schema": "dcgm/v1",
    "sources.dra.mode": "kubernetes",
}
KEYS = {"1": _OF_VERSION_1, "2": _OF_VERSION_2}

ROW_KEYS = ("name", "prometheusType", "prometheus_type", "help")
_RETENTION = ("maxAge", "maxSamples")
_WATCH = ("max_keep_age", "max_keep_samples")
# The keys inside those above that hold a mapping, or a list of them.
_INNER_KEYS = {
    "metrics.fields": ROW_KEYS,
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


def drop_unknown_keys(content: Any, version: str, path: Path) -> tuple[Any, list[str]]:
    """Give the content without its unknown keys, and a message about each.

    Raises InputError for a key that may be a security setting, or contains one.
    """
    complaints: list[str] = []
    names: set[str] = set()
    too_many = InputError(f"{path} has too many unknown keys; check that it is the right file")

    @cache
    def is_sensitive(name: str) -> bool:
        names.add(name)
        if len(names) > _MAX_NAMES:
            raise too_many
        return may_be_security_setting(name)

    def complain(key: str, name: str, value: Any, known: Collection[str]) -> None:
        if len(complaints) == _MAX_UNKNOWN:
            raise too_many
        hint = did_you_mean(name.lower(), known)
        complaint = f"{path}: {quoted(key)} is not a key of version {version}{hint}"
        if suspect := next(filter(is_sensitive, _keys_with_values({name: value})), None):
            subject = "it" if suspect == name else f"its key {quoted(suspect)}"
            raise InputError(
                f"{complaint}, and {subject} may be a security setting; correct or remove it"
            )
        complaints.append(complaint)

    def cleaned(node: Any, prefix: str, shown: str) -> Any:
        known = known_below(version, prefix)
        if known and isinstance(node, list):
            return [cleaned(each, prefix, shown) for each in node]
        if not known or not isinstance(node, dict):
            return node
        kept = {}
        for name, value in node.items():
            if name in known or ANY_NAME in known:
                step = name if name in known else ANY_NAME
                kept[name] = cleaned(value, f"{prefix}{step}.", f"{shown}{name}.")
            else:
                complain(f"{shown}{name}", name, value, known)
        return kept

    return cleaned(content, "", ""), complaints


def _keys_with_values(node: Any) -> Iterator[str]:
    if isinstance(node, list):
        for each in node:
            yield from _keys_with_values(each)
    elif isinstance(node, dict):
        for name, value in node.items():
            if value not in EMPTY:
                yield name
                yield from _keys_with_values(value)
