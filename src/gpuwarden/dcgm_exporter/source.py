"""Builds the agent's settings from dcgm-exporter's flags, variables and files."""

import asyncio
import os
import re
import socket
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from gpuwarden.agent.options import all_options
from gpuwarden.agent.registry import HostProcessIntegration, KubernetesIntegration, entity_fields
from gpuwarden.agent.settings import SIM_VARIABLE, Settings, SettingsSource, load_settings
from gpuwarden.base.errors import InputError, located
from gpuwarden.base.patterns import Pattern, Regex, check_patterns
from gpuwarden.base.text import quoted
from gpuwarden.base.text_files import read_text
from gpuwarden.base.yaml_files import LONGEST_VALUE
from gpuwarden.dcgm_exporter import intervals
from gpuwarden.dcgm_exporter.flags import FLAGS, SWITCH, FlagValue
from gpuwarden.dcgm_exporter.series.derived import DERIVED
from gpuwarden.dcgm_exporter.series.families import ExporterOptions, ExporterSeries
from gpuwarden.dcgm_exporter.yaml_config import ITEM_SEPARATOR, Entry, YamlConfig, read_yaml_config
from gpuwarden.model import catalogue
from gpuwarden.model.counters import Counter, Naming, apply_naming, stock_counter
from gpuwarden.model.counters_csv import counters_of, has_only_comments, rows_in

_OPTIONS = all_options()
# dcgm-exporter's flag, and the option that takes the same text.
_SAME_AS_OPTION = {
    "address": "listen",
    "devices": "devices",
    "switch-devices": "switch-devices",
    "cpu-devices": "cpu-devices",
    "remote-hostengine-info": "dcgm-engine",
    "hpc-job-mapping-dir": "hpc-job-mapping-dir",
    "web-config-file": "web-config-file",
    "log-format": "log-format",
    "pod-resources-kubelet-socket": "kubelet-socket",
    "container-runtime-socket": "container-runtime-socket",
}
_DEFAULTS = {
    "interval": "30s",
    "host-labels": "Hostname,hostname",
    "slurm": "off",
    "host-owners": "false",
}
# dcgm-exporter's own flags choose the counters, the labels and the YAML file.
_IGNORED = [f"GPUWARDEN_{each}" for each in ("COUNTERS", "NAMES", "OWNER_LABELS", "CONFIG")]
_CONFIG_MAP = re.compile(r"([a-z0-9][a-z0-9-]*) *: *([a-z0-9][a-z0-9.-]*)")
_WINDOW_MS = 300_000
_TIMES = ("collect-interval", "xid-count-window-size", "clock-events-count-window-size")
_POD_LABELS = "kubernetes-enable-pod-labels"
_NEED_API_SERVER = {_POD_LABELS, "kubernetes-enable-pod-uid", "kubernetes-virtual-gpus"}
_NO_API_SERVER = (
    "without the API server, pod labels, pod_uid and per-pod use are left out; give the pod a "
    "service account token"
)

# The files in dcgm-exporter's image. Built-in equivalents are used when they are missing.
_FOLDER = Path("/etc/dcgm-exporter")
DEFAULT_FILE = _FOLDER / "default-counters.csv"
# It is of version 2, and every setting in it has its default.
STOCK_CONFIG = _FOLDER / "config.yaml"
_CLASSIC = tuple(name for name in catalogue.DEFAULT_NAMES if name != "DCGM_FI_DEV_FB_TOTAL")
_OF_1X = tuple(
    f"dcgm_{name}"
    for name in (
        *("sm_clock", "memory_clock", "memory_temp", "gpu_temp", "power_usage"),
        *("total_energy_consumption", "pcie_replay_counter", "gpu_utilization"),
        *("mem_copy_utilization", "enc_utilization", "dec_utilization", "xid_errors"),
        *("fb_free", "fb_used", "nvlink_bandwidth_total", "fi_prof_gr_engine_active"),
        *("fi_prof_pipe_tensor_active", "fi_prof_dram_active"),
        *("fi_prof_pcie_tx_bytes", "fi_prof_pcie_rx_bytes"),
    )
)
STOCK_FILES = {
    DEFAULT_FILE: _CLASSIC,
    _FOLDER / "dcp-metrics-included.csv": _CLASSIC,
    _FOLDER / "1.x-compatibility-metrics.csv": _OF_1X,
}


class ExporterSource(SettingsSource):
    """Reads the settings as dcgm-exporter would.

    GPUWARDEN_* variables override its defaults, and are overridden by its flags and variables.
    `warnings` are added to its own. With `offline`, a ConfigMap is not read.
    """

    def __init__(
        self,
        given: Mapping[str, FlagValue],
        environ: Mapping[str, str],
        warnings: Sequence[str] = (),
        *,
        offline: bool = False,
    ) -> None:
        self._given, self._warnings, self._offline = given, warnings, offline
        self._is_reload = False
        defaults = {_OPTIONS[name].variable: text for name, text in _DEFAULTS.items()}
        variables = {name: text for name, text in environ.items() if text and name not in _IGNORED}
        super().__init__({}, defaults | variables)
        self._is_reload = True

    def read(self) -> Settings:
        paths = [Path(file.text)] if (file := self._given.get("config-file")) and file.text else []
        config = YamlConfig("", {})
        if paths == [STOCK_CONFIG] and not os.path.lexists(STOCK_CONFIG):
            warning = f"{STOCK_CONFIG} does not exist, so dcgm-exporter's stock settings apply"
            config = YamlConfig("2", {}, warnings=[warning])
        elif paths:
            config = read_yaml_config(paths[0])
        given = {name: each for name, each in {**config.given, **self._given}.items() if each.text}
        on = {name for name, each in given.items() if FLAGS[name].form == SWITCH and each.is_on}
        options = dict(_options(given, on))
        if "kubernetes" in self._given and self._environ.get(SIM_VARIABLE):
            # A simulated machine uses the host's kubelet only when it is asked to, as -k does.
            named = self._environ.get(_OPTIONS["kubelet-socket"].variable)
            options.setdefault("kubelet-socket", named or str(KubernetesIntegration.default_socket))
        settings = load_settings(options, self._environ)
        if settings.strict and config.unknown:
            raise InputError(f"{config.unknown[0]}; correct it, or leave out --strict")
        warnings = [*self._warnings, *_warnings(given, config)]
        self.paths = paths
        counters, interval = self._timed_counters(given, config, settings, warnings)
        if interval != settings.interval:  # the integrations have taken it too
            settings = load_settings(options | {"interval": f"{interval:.3f}s"}, self._environ)
        host = settings.integration(HostProcessIntegration)
        if "container-labels" in on and (obstacle := host.obstacle()):
            warnings.append("--container-labels has no effect, since {}; {}".format(*obstacle))
        kubernetes = settings.integration(KubernetesIntegration)
        patterns = _allowed_labels(given, warnings) if _POD_LABELS in on else ()
        if "kubernetes" in on and on & _NEED_API_SERVER:
            if kubernetes.settings.has_api:
                settings = settings.with_integration(kubernetes.with_pod_labels(patterns))
            else:
                warnings.append(_NO_API_SERVER)
        usage = settings.usage
        return replace(
            settings,
            counters=tuple(counters),
            # dcgm-exporter reads only at its interval, and keeps nothing about jobs.
            usage=replace(usage, usage=usage.usage and usage.is_asked_for),
            hardware=ExporterSeries(
                _series_options(given, on, self._environ), settings.overrides.xids
            ),
            warnings=tuple(dict.fromkeys(warnings)),
        )

    def _timed_counters(
        self,
        given: Mapping[str, FlagValue],
        config: YamlConfig,
        settings: Settings,
        warnings: list[str],
    ) -> tuple[list[Counter], float]:
        """Give the counters of all entries with their periods, and the cycle's interval."""
        entries = config.entries
        if "collectors" in given or _config_map(given):
            groups = [group for each in entries for group in each.groups]
            entries = [Entry(given.get("collectors"), None, entries[0].interval, groups)]
        counters, periods = list[Counter](), list[float]()
        for entry in entries:
            asked = given.get("collect-interval", entry.interval)
            periods.append(intervals.seconds_of(asked, warnings) if asked else settings.interval)
            listed, skipped = self._counters(given, entry, config.version, settings)
            warnings += skipped
            counters += intervals.with_periods(listed, periods[-1], entry.groups, warnings)
        interval = min([*periods, *(each.period for each in counters)])
        return intervals.merged(counters, interval), interval

    def _counters(
        self, given: Mapping[str, FlagValue], entry: Entry, version: str, settings: Settings
    ) -> tuple[list[Counter], list[str]]:
        """Read the counters from the ConfigMap, the YAML file or the CSV file, with warnings."""
        if name := _config_map(given):
            origin = f"the ConfigMap {name.text}"
            kubernetes = settings.integration(KubernetesIntegration)
            if not (found := _CONFIG_MAP.fullmatch(name.text.strip())):
                raise name.error("is not NAMESPACE:NAME; correct it")
            if self._offline:
                return [], []
            if not kubernetes.settings.has_api:
                remedy = "give the pod a service account"
                raise InputError(f"{name.origin} needs the API server; {remedy}")
            text = asyncio.run(kubernetes.read_config_map(found[1], found[2], "metrics"))
            rows = rows_in(text, origin)
        elif entry.rows is not None:
            origin, rows = str(self.paths[0]), entry.rows
        else:
            path = Path(entry.file.text) if entry.file else DEFAULT_FILE
            self.paths, origin = [*self.paths, path], str(path)
            if path in STOCK_FILES and not os.path.lexists(path):
                # The release that brought version 2 also changed the default names.
                is_new = version == "2" and path == DEFAULT_FILE
                stock = map(stock_counter, STOCK_FILES[path])
                return apply_naming(stock, Naming.BOTH if is_new else Naming.CLASSIC), []
            text = read_text(path)
            # A file that is being rewritten is empty for a moment, so a reload refuses this.
            if has_only_comments(text) and not (self._is_reload or settings.strict):
                return [], [f"{origin} has no rows, so only the gpuwarden_* series are served"]
            rows = rows_in(text, origin)
        return counters_of(
            rows, origin, strict=settings.strict, derived=DERIVED, entity_fields=entity_fields
        )


def _config_map(given: Mapping[str, FlagValue]) -> FlagValue | None:
    name = given.get("configmap-data")
    return name if name and name.text != "none" else None


def _options(given: Mapping[str, FlagValue], on: set[str]) -> Iterator[tuple[str, str]]:
    """Translate the flags into the agent's own options."""
    texts = {option: given[flag] for flag, option in _SAME_AS_OPTION.items() if flag in given}
    if "web-systemd-socket" in on:
        texts.pop("listen", None)
    elif address := texts.get("listen"):
        texts["listen"] = FlagValue(_with_port_number(address.text), address.origin)
    for name, (text, origin) in texts.items():
        with located(origin):  # so that an error names dcgm-exporter's flag
            _OPTIONS[name].parse(text.strip())
        yield name, text
    for name in given.keys() & {"web-systemd-socket", "strict"}:
        yield name, str(name in on)
    if "remote-hostengine-info" in given:
        yield "dcgm-only", "true"
    if "container-labels" in on:
        yield "host-owners", "true"
    if "debug" in on:
        yield "log-level", "debug"
    if "kubernetes" not in on:
        yield "kubelet-socket", "off"


def _with_port_number(address: str) -> str:
    """Replace a service's name by its port, and a missing port by 0, as Go does."""
    host, colon, port = address.strip().rpartition(":")
    try:
        return f"{host}:{socket.getservbyname(port, 'tcp')}" if colon else address
    except (OSError, ValueError):
        return f"{host}:{port.removeprefix('+') or 0}"


def _warnings(given: Mapping[str, FlagValue], config: YamlConfig) -> Iterator[str]:
    """Name the flags and keys that do not do here what they do in dcgm-exporter."""
    yield from (f"{each}; it has no effect" for each in config.unknown)
    yield from config.warnings
    for time in filter(None, map(given.get, _TIMES)):
        text, number = time.text.strip(), time.milliseconds
        if re.fullmatch(r"\+?0[0-7_]+", text) and int(text, 8) != number:
            yield (
                f"{time.origin}: {quoted(text)} is {number} ms here, but {int(text, 8)} ms to "
                "dcgm-exporter, which reads it as octal; remove the leading zero"
            )
    ignored = [each.origin for name, each in given.items() if not FLAGS[name].help]
    if ignored or config.ignored:
        yield f"gpuwarden ignores these settings: {', '.join([*ignored, *config.ignored])}"


def _allowed_labels(given: Mapping[str, FlagValue], warnings: list[str]) -> tuple[Pattern, ...]:
    """Give the usable patterns of the allow list, and add a warning for each other one."""
    text, origin = given.get("kubernetes-pod-label-allowlist-regex", ("", ""))
    if len(text) > LONGEST_VALUE:
        raise InputError(f"{origin}: the value is longer than 64 KiB; shorten it")
    items = text.split(ITEM_SEPARATOR if ITEM_SEPARATOR in text else ",")
    patterns = [Regex(each.strip()) for each in items if each.strip()]
    with located(origin):
        wrong = check_patterns(patterns)
    warnings += [f"{origin}: {each}, so it matches no label; correct it" for each in wrong.values()]
    return tuple(each for each in patterns if each not in wrong) if patterns else ("*",)


def _series_options(
    given: Mapping[str, FlagValue], on: set[str], environ: Mapping[str, str]
) -> ExporterOptions:
    def window(name: str) -> int:
        return given[name].milliseconds if name in given else _WINDOW_MS

    host = environ.get("GPUWARDEN_NODE_NAME") or environ.get("NODE_NAME") or socket.gethostname()
    if (engine := given.get("remote-hostengine-info")) and "kubernetes" not in on:
        found = re.fullmatch(r"(?:tcp://)?\[?([^/]+?)\]?(?::[0-9]+)?", engine.text.strip())
        host = found[1] if found else host
    host_labels = _OPTIONS["host-labels"].parse(environ["GPUWARDEN_HOST_LABELS"].strip())
    devices = given["devices"].text if "devices" in given else environ.get("GPUWARDEN_DEVICES", "f")
    return ExporterOptions(
        host_name=host,
        host_labels=() if "no-hostname" in on else host_labels,
        slices_replace_gpu=devices.strip() == "f",
        old_namespace="use-old-namespace" in on,
        dashes_in_model="replace-blanks-in-model-name" in on,
        with_replicas={"kubernetes", "kubernetes-virtual-gpus"} <= on,
        with_dra="kubernetes-enable-dra" in on,
        with_pod_uid="kubernetes-enable-pod-uid" in on,
        with_containers="container-labels" in on,
        xid_window_ms=window("xid-count-window-size"),
        clock_window_ms=window("clock-events-count-window-size"),
        requires_gpus="health-require-gpus" in on,
    )
