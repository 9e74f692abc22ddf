"""dcgm-exporter's YAML file, in versions 1 and 2, as the flags that it stands for."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from gpuwarden.agent.exporter.flags import Given
from gpuwarden.agent.options import parse_duration
from gpuwarden.host.yaml_files import read_yaml
from gpuwarden.model.counters_csv import Row
from gpuwarden.model.errors import InputError, did_you_mean

_FIELDS, _INTERVAL, _IGNORED = "fields", "collect-interval", ""
_KEYS = {
    "1": {
        "metrics.file": "collectors",
        "metrics.fields": _FIELDS,
        "collection.interval": _INTERVAL,
        "collection.watchGroups": _IGNORED,
    },
    "2": {
        "metrics.file": "collectors",
        "metrics.fields": _FIELDS,
        "metrics.every": _INTERVAL,
        "metrics.overrides": _IGNORED,
        "metrics.entities": _IGNORED,
        "metrics.enrichment.kubernetes": "kubernetes",
        "metrics.enrichment.container": "container-labels",
        "metrics.enrichment.dra": "kubernetes-enable-dra",
        "metrics.enrichment.hpc_jobs": "hpc-jobs",
        "outputs.prometheus.listen": "address",
        "sources.dcgm.hostengine": "remote-hostengine-info",
        "sources.kubernetes.pod_resources_socket": "pod-resources-kubelet-socket",
        "sources.kubernetes.gpu_id_type": "kubernetes-gpu-id-type",
        "sources.kubernetes.additional_resource_names": "nvidia-resource-names",
        "sources.kubernetes.virtual_gpus": "kubernetes-virtual-gpus",
        "sources.kubernetes.pod_uid": "kubernetes-enable-pod-uid",
        "sources.kubernetes.pod_labels.enabled": "kubernetes-enable-pod-labels",
        "sources.kubernetes.pod_labels.allow": "kubernetes-pod-label-allowlist-regex",
        "sources.hpc_jobs.mapping_dir": "hpc-job-mapping-dir",
        "server.web_config_file": "web-config-file",
        "server.systemd_socket": "web-systemd-socket",
        "server.max_concurrent_scrapes": "max-concurrent-scrapes",
    },
}
_ROW_KEYS = ("name", "prometheusType", "prometheus_type", "help")
# The items of a list may hold commas.
ITEM_SEPARATOR = "\n"


class YamlConfig(NamedTuple):
    version: str
    given: dict[str, Given]
    rows: list[Row] | None
    ignored: list[str]


def read_yaml_config(path: Path) -> YamlConfig:
    """Raises InputError."""
    content = read_yaml(path)
    version = str(content.pop("version", "")) if isinstance(content, dict) else ""
    if version not in _KEYS:
        raise InputError(f"{path} has no version that is known; begin it with 'version: 1', or 2")
    if isinstance(sets := content.get("metrics"), list):
        if len(sets) > 1:
            raise InputError(f"{path}: metrics has {len(sets)} entries; merge them into one")
        content["metrics"] = next(iter(sets), None)
    given, rows, ignored = {}, None, []
    for key, value in _leaves(content, "", _KEYS[version], path):
        flag, origin = _KEYS[version][key], f"{path}: {key}"
        if flag == _FIELDS:
            rows = list(_rows(value, origin))
        elif flag == _IGNORED:
            ignored.append(key)
        elif flag == _INTERVAL:
            given[flag] = Given(_milliseconds(_text(value, origin), origin), origin)
        else:
            given[flag] = Given(_text(value, origin), origin)
    if rows is not None and "collectors" in given:
        raise InputError(f"{path}: metrics has both a file and fields; keep one")
    if "hpc-jobs" in given and not given.pop("hpc-jobs").is_on:
        given.pop("hpc-job-mapping-dir", None)
    return YamlConfig(version, given, rows, ignored)


def _leaves(node: Any, prefix: str, keys: dict[str, str], path: Path) -> Iterator[tuple[str, Any]]:
    known = {key.removeprefix(prefix).partition(".")[0] for key in keys if key.startswith(prefix)}
    if not isinstance(node, dict):
        raise InputError(f"{path}: {prefix[:-1]} takes keys; use {', '.join(sorted(known))}")
    for name, value in node.items():
        if name not in known:
            key, hint = f"{prefix}{name}"[:100], did_you_mean(str(name), known)
            raise InputError(f"{path}: {key!r} is no key of this version{hint}; correct it")
        if value is not None and prefix + name in keys:
            yield prefix + name, value
        elif value is not None:
            yield from _leaves(value, f"{prefix}{name}.", keys, path)


def _text(value: Any, origin: str) -> str:
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str | int | float) for item in items):
        raise InputError(f"{origin}: this is nested; give a single value or a flat list")
    return "".join(f"{item}{ITEM_SEPARATOR * isinstance(value, list)}" for item in items)


def _milliseconds(text: str, origin: str) -> str:
    try:
        if not text.strip()[-1:].isalpha():
            raise InputError(f"{text[:100]!r} has no unit; write 30s or 500ms")
        return str(round(parse_duration(text.strip()) * 1000))
    except InputError as error:
        raise InputError(f"{origin}: {error}") from error


def _rows(value: Any, origin: str) -> Iterator[Row]:
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        raise InputError(f"{origin}: this is no list of fields; begin each with '- name:'")
    for number, entry in enumerate(value, start=1):
        place = f"{origin}, entry {number}"
        if unknown := [str(key) for key in entry if key not in _ROW_KEYS]:
            hint = did_you_mean(unknown[0], _ROW_KEYS)
            raise InputError(f"{place}: {unknown[0][:100]!r} is no key{hint}; correct it")
        name, camel, snake, words = (_text(entry.get(k) or "", place).strip() for k in _ROW_KEYS)
        yield Row(place, name, (camel or snake).lower(), words)
