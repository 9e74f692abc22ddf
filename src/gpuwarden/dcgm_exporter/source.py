"""Builds the agent's settings from dcgm-exporter's flags, variables and files."""

import asyncio
import os
import re
import socket
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from gpuwarden.agent.options import LONGEST_INTERVAL, SHORTEST_INTERVAL, all_options
from gpuwarden.agent.registry import KubernetesIntegration
from gpuwarden.agent.settings import SIM_VARIABLE, Settings, SettingsSource, load_settings
from gpuwarden.base.errors import InputError
from gpuwarden.base.patterns import Pattern, Regex, check_patterns
from gpuwarden.base.text import quoted
from gpuwarden.base.text_files import read_text
from gpuwarden.base.yaml_files import LONGEST_VALUE
from gpuwarden.dcgm_exporter.flags import FLAGS, SWITCH, FlagValue
from gpuwarden.dcgm_exporter.series.derived import DERIVED
from gpuwarden.dcgm_exporter.series.families import ExporterSeries
from gpuwarden.dcgm_exporter.series.options import ExporterOptions
from gpuwarden.dcgm_exporter.stock import DEFAULT_FILE, STOCK_CONFIG, stock_counters
from gpuwarden.dcgm_exporter.values import milliseconds, warnings_of_octal, with_port_number
from gpuwarden.dcgm_exporter.yaml_config import ITEM_SEPARATOR, YamlConfig, read_yaml_config
from gpuwarden.model.counters import Counter, Naming, apply_naming
from gpuwarden.model.counters_csv import counters_of, has_only_comments, rows_in

_OPTIONS = all_options()
# dcgm-exporter's flag, and the option that takes the same text.
_SAME_AS_OPTION = {
    "address": "listen",
    "devices": "devices",
    "remote-hostengine-info": "dcgm-engine",
    "hpc-job-mapping-dir": "hpc-job-mapping-dir",
    "web-config-file": "web-config-file",
    "log-format": "log-format",
    "pod-resources-kubelet-socket": "kubelet-socket",
}
_DEFAULTS = {"interval": "30s", "host-labels": "Hostname,hostname", "slurm": "off"}
_WINDOW_MS = 300_000
_TIMES = ("collect-interval", "xid-count-window-size", "clock-events-count-window-size")
MISSING_SERIES = "unlike dcgm-exporter, gpuwarden has no series for NVSwitches, their links or CPUs"


class ExporterSource(SettingsSource):
    """Reads the settings as dcgm-exporter would.

    GPUWARDEN_* variables override its defaults, and are overridden by its flags and variables.
    `notices` are added to the warnings. With `offline`, a ConfigMap is not read.
    """

    def __init__(
        self,
        given: Mapping[str, FlagValue],
        environ: Mapping[str, str],
        notices: Sequence[str] = (),
        *,
        offline: bool = False,
    ) -> None:
        self._given, self._notices, self._offline = given, notices, offline
        self._is_reload = False
        defaults = {_OPTIONS[name].variable: text for name, text in _DEFAULTS.items()}
        # dcgm-exporter's own flags choose the counters, the labels and the YAML file.
        ignored = [f"GPUWARDEN_{each}" for each in ("COUNTERS", "NAMES", "OWNER_LABELS", "CONFIG")]
        super().__init__(
            {}, defaults | {k: v for k, v in environ.items() if v and k not in ignored}
        )
        self._is_reload = True

    def read(self) -> Settings:
        paths = [Path(file.text)] if (file := self._given.get("config-file")) and file.text else []
        config, notices = YamlConfig("", {}, None), list(self._notices)
        if paths == [STOCK_CONFIG] and not os.path.lexists(STOCK_CONFIG):
            config = YamlConfig("2", {}, None)
            notices.append(
                f"{STOCK_CONFIG} does not exist, so dcgm-exporter's stock settings apply"
            )
        elif paths:
            config = read_yaml_config(paths[0])
        given = {
            name: each for name, each in (config.given | dict(self._given)).items() if each.text
        }
        on = {name for name, each in given.items() if FLAGS[name].form == SWITCH and each.is_on}
        options = dict(_options(given, on))
        if "kubernetes" in self._given and self._environ.get(SIM_VARIABLE):
            # A simulated machine uses the host's kubelet only when it is asked to, as -k does.
            named = self._environ.get(_OPTIONS["kubelet-socket"].variable)
            options.setdefault("kubelet-socket", named or str(KubernetesIntegration.default_socket))
        settings = load_settings(options, self._environ)
        if settings.strict and config.unknown:
            raise InputError(f"{config.unknown[0]}; correct it, or leave out --strict")
        notices += [f"{each}; it has no effect" for each in config.unknown]
        notices += config.warnings
        notices += [w for name in _TIMES if name in given for w in warnings_of_octal(given[name])]
        kubernetes, warnings = _kubernetes(settings.integration(KubernetesIntegration), given, on)
        counters, skipped = self._counters(given, config, settings, paths)
        asked = given.get("collect-interval")
        if asked and milliseconds(asked) != round(settings.interval * 1000):
            warnings.append(
                f"{asked.origin} is out of range, so the interval is {settings.interval:g} s"
            )
        unused = [each.origin for name, each in given.items() if not FLAGS[name].help]
        if unused or config.ignored:
            warnings.append(
                f"gpuwarden ignores these settings: {', '.join([*unused, *config.ignored])}"
            )
        return replace(
            settings.with_integration(kubernetes),
            counters=tuple(counters),
            hardware=ExporterSeries(_series_options(given, on, self._environ), settings.xid_rules),
            warnings=(MISSING_SERIES, *notices, *warnings, *skipped),
        )

    def _counters(
        self,
        given: Mapping[str, FlagValue],
        config: YamlConfig,
        settings: Settings,
        paths: list[Path],
    ) -> tuple[list[Counter], list[str]]:
        self.paths = paths
        if (name := given.get("configmap-data")) and name.text != "none":
            origin, address = f"the ConfigMap {name.text}", _config_map_address(name)
            if self._offline:
                return [], []
            rows = rows_in(_config_map(*address, name.origin, settings), origin)
        elif config.rows is not None and "collectors" not in given:
            origin, rows = str(paths[0]), config.rows
        else:
            path = Path(given["collectors"].text) if "collectors" in given else DEFAULT_FILE
            self.paths, origin = [*paths, path], str(path)
            if not os.path.lexists(path) and (stock := stock_counters(path)):
                # The release that brought version 2 also changed the default names.
                is_new = config.version == "2" and path == DEFAULT_FILE
                return apply_naming(stock, Naming.BOTH if is_new else Naming.CLASSIC), []
            text = read_text(path)
            # A file that is being rewritten is empty for a moment, so a reload refuses this.
            if has_only_comments(text) and not (self._is_reload or settings.strict):
                return [], [f"{origin} has no rows, so only the gpuwarden_* series are served"]
            rows = rows_in(text, origin)
        return counters_of(rows, origin, strict=settings.strict, derived=DERIVED)


def _options(given: Mapping[str, FlagValue], on: set[str]) -> Iterator[tuple[str, str]]:
    texts = {option: given[flag] for flag, option in _SAME_AS_OPTION.items() if flag in given}
    if "web-systemd-socket" in on:
        texts.pop("listen", None)
    elif address := texts.get("listen"):
        texts["listen"] = FlagValue(with_port_number(address.text), address.origin)
    if interval := given.get("collect-interval"):
        seconds = min(max(milliseconds(interval) / 1000, SHORTEST_INTERVAL), LONGEST_INTERVAL)
        texts["interval"] = FlagValue(f"{seconds:.3f}s", interval.origin)
    for name, (text, origin) in texts.items():
        try:
            _OPTIONS[name].parse(text.strip())
        except InputError as error:
            raise InputError(f"{origin}: {error}") from error
        yield name, text
    for name in given.keys() & {"web-systemd-socket", "strict"}:
        yield name, str(name in on)
    if "remote-hostengine-info" in given:
        yield "dcgm-only", "true"
    if "debug" in on:
        yield "log-level", "debug"
    if "kubernetes" not in on:
        yield "kubelet-socket", "off"


def _kubernetes(
    kubernetes: KubernetesIntegration, given: Mapping[str, FlagValue], on: set[str]
) -> tuple[KubernetesIntegration, list[str]]:
    labels = "kubernetes-enable-pod-labels"
    patterns, warnings = (
        _allowed_labels(given.get("kubernetes-pod-label-allowlist-regex"))
        if labels in on
        else ((), [])
    )
    details = on & {labels, "kubernetes-enable-pod-uid", "kubernetes-virtual-gpus"}
    if "kubernetes" not in on or not details:
        return kubernetes, warnings
    if not kubernetes.settings.has_api:
        lack = "without the API server, pod labels, pod_uid and per-pod use are left out"
        return kubernetes, [f"{lack}; give the pod a service account token", *warnings]
    return kubernetes.with_pod_labels(patterns), warnings


def _allowed_labels(listed: FlagValue | None) -> tuple[tuple[Pattern, ...], list[str]]:
    """Give the usable patterns of the allow list, and a warning for each other one."""
    text, origin = listed or ("", "")
    if len(text) > LONGEST_VALUE:
        raise InputError(f"{origin}: the value is longer than 64 KiB; shorten it")
    items = text.split(ITEM_SEPARATOR if ITEM_SEPARATOR in text else ",")
    patterns = [Regex(each.strip()) for each in items if each.strip()]
    if not patterns:
        return ("*",), []
    try:
        wrong = check_patterns(patterns)
    except InputError as error:
        raise InputError(f"{origin}: {error}") from error
    warnings = [f"{origin}: {each}, so it matches no label; correct it" for each in wrong.values()]
    return tuple(each for each in patterns if each not in wrong), warnings


def _series_options(
    given: Mapping[str, FlagValue], on: set[str], environ: Mapping[str, str]
) -> ExporterOptions:
    def window(name: str) -> int:
        return milliseconds(given[name]) if name in given else _WINDOW_MS

    host = environ.get("GPUWARDEN_NODE_NAME") or environ.get("NODE_NAME") or socket.gethostname()
    if (engine := given.get("remote-hostengine-info")) and "kubernetes" not in on:
        found = re.fullmatch(r"(?:tcp://)?\[?([^/]+?)\]?(?::[0-9]+)?", engine.text.strip())
        host = found[1] if found else host
    host_labels = _OPTIONS["host-labels"].parse(environ["GPUWARDEN_HOST_LABELS"].strip())
    selector = (
        given["devices"].text if "devices" in given else environ.get("GPUWARDEN_DEVICES", "f")
    )
    return ExporterOptions(
        host_name=host,
        host_labels=() if "no-hostname" in on else host_labels,
        slices_replace_gpu=selector.strip() == "f",
        old_namespace="use-old-namespace" in on,
        dashes_in_model="replace-blanks-in-model-name" in on,
        with_replicas={"kubernetes", "kubernetes-virtual-gpus"} <= on,
        with_dra="kubernetes-enable-dra" in on,
        with_pod_uid="kubernetes-enable-pod-uid" in on,
        xid_window_ms=window("xid-count-window-size"),
        clock_window_ms=window("clock-events-count-window-size"),
        requires_gpus="health-require-gpus" in on,
    )


def _config_map_address(given: FlagValue) -> tuple[str, str]:
    found = re.fullmatch(r"([a-z0-9][a-z0-9-]*) *: *([a-z0-9][a-z0-9.-]*)", given.text.strip())
    if not found:
        raise InputError(f"{given.origin}: {quoted(given.text)} is not NAMESPACE:NAME; correct it")
    return found[1], found[2]


def _config_map(namespace: str, name: str, origin: str, settings: Settings) -> str:
    kubernetes = settings.integration(KubernetesIntegration)
    if not kubernetes.settings.has_api:
        raise InputError(f"{origin} needs the API server; give the pod a service account")
    return asyncio.run(kubernetes.read_config_map(namespace, name, "metrics"))
