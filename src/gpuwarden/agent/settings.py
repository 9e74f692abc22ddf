"""The agent's settings: a flag beats a variable, which beats the file."""

import os
import socket
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct

from gpuwarden.agent.options import CONFIG, OPTIONS, Option
from gpuwarden.base.errors import InputError
from gpuwarden.base.text_files import read_text
from gpuwarden.integrations.kubernetes.plugin.settings import (
    MAX_MPS_CLIENTS,
    PluginSettings,
    Sharing,
)
from gpuwarden.integrations.kubernetes.settings import (
    DEFAULT_SOCKET,
    SERVICE_ACCOUNT_TOKEN,
    KubernetesSettings,
)
from gpuwarden.integrations.slurm.settings import SlurmSettings
from gpuwarden.metrics.hardware import HardwareSeries, NativeSeries
from gpuwarden.model.counters import Counter, apply_naming, default_counters
from gpuwarden.model.counters_csv import parse_counters
from gpuwarden.model.selector import Selector
from gpuwarden.model.xids import XidRule
from gpuwarden.repair.settings import RepairSettings

SIM_VARIABLE = "GPUWARDEN_SIM"
SYSTEM_STATE_DIR = Path("/var/lib/gpuwarden")
_SLURM_KEYS = ("slurm_conf", "slurm_bin", "gres_conf", "gres_map")
_API_KEYS = ("pod_metadata", "pod_labels", "node_events", "node_condition")
_KUBERNETES_KEYS = ("kubelet_socket", "kubeconfig", "device_plugin", *_API_KEYS)


class Settings(Struct, frozen=True, kw_only=True):
    listen: tuple[str, int]
    web_config_file: Path | None
    web_systemd_socket: bool
    interval: float
    counters: tuple[Counter, ...]
    strict: bool
    devices: Selector
    dcgm: str
    dcgm_engine: str | None
    dcgm_only: bool
    node_name: str
    # Otherwise Slurm's name for the node replaces it.
    node_name_is_given: bool
    node_name_from_pod: bool
    hardware: HardwareSeries
    kubernetes: KubernetesSettings
    slurm: SlurmSettings | None
    job_folder: Path | None
    xid_rules: dict[int, XidRule]
    kernel_log: bool
    node_events: bool
    node_condition: bool
    device_plugin: PluginSettings | None
    repair: RepairSettings
    host_root: Path
    state_dir: Path
    log_format: str
    log_level: str
    demo: bool
    simulation: Path | None
    # For the log, which does not exist yet while the settings are read.
    warnings: tuple[str, ...]
    # For a command that only looks: nothing is written to the state folder or the cluster.
    read_only: bool = False

    @property
    def driver_root(self) -> Path:
        """Where the driver's files and the kernel log are."""
        return _driver_root(self.host_root, is_simulated=self.simulation is not None)

    def state_file(self, name: str) -> Path:
        """A simulated node must not touch what a real agent has stored."""
        return self.state_dir / f"{name}{'.simulated' if self.simulation else ''}.json"


def _driver_root(host_root: Path, *, is_simulated: bool) -> Path:
    """This host's driver is not a simulated machine's, so that gets a root with nothing in it."""
    return Path(os.devnull) if is_simulated and host_root == Path("/") else host_root


class SettingsSource:
    """Where the settings come from, so that they can be read again. Raises InputError."""

    def __init__(self, flags: Mapping[str, str], environ: Mapping[str, str]) -> None:
        self._flags, self._environ = dict(flags), dict(environ)
        self.paths: list[Path] = []
        self.first = self.read()

    def read(self) -> Settings:
        flags, environ = self._flags, self._environ
        chosen = _choose_all(flags, environ)
        # Before the counters are read, so that a bad file is watched until it is good.
        named = (_choose(CONFIG, flags, environ, {}), chosen["counters"])
        self.paths = [path for path in named if path]
        return _settings_of(chosen, environ)


def load_settings(flags: Mapping[str, str], environ: Mapping[str, str]) -> Settings:
    """`flags` maps option names to their text. Raises InputError."""
    return SettingsSource(flags, environ).first


def _choose_all(flags: Mapping[str, str], environ: Mapping[str, str]) -> dict[str, Any]:
    in_file = _options_in_file(flags, environ)
    chosen = {option.key: _choose(option, flags, environ, in_file) for option in OPTIONS}
    if environ.get(SIM_VARIABLE) and not chosen["demo"]:
        named = {each.key for each in OPTIONS if _is_named(each, flags, environ, in_file)}
        _ignore_the_hosts_schedulers(chosen, named)
    return chosen


def _is_named(
    option: Option, flags: Mapping[str, str], environ: Mapping[str, str], in_file: Container[str]
) -> bool:
    return option.name in flags or option.name in in_file or bool(environ.get(option.variable))


def _ignore_the_hosts_schedulers(chosen: dict[str, Any], named: Container[str]) -> None:
    """Turn off each one that no option asks for, or a simulated reset would fence a real node."""
    if not any(chosen[key] for key in _KUBERNETES_KEYS):
        chosen["kubelet_socket"] = "off"
    if not any(key in named for key in ("slurm", "host_root", *_SLURM_KEYS)):
        chosen["slurm"] = "off"


def _settings_of(chosen: dict[str, Any], environ: Mapping[str, str]) -> Settings:
    counters, warnings = default_counters(), list[str]()
    if path := chosen["counters"]:
        counters, warnings = parse_counters(read_text(path), str(path), strict=chosen["strict"])
    chosen["counters"] = tuple(apply_naming(counters, chosen.pop("names")))

    if chosen["dcgm_only"]:
        if chosen["dcgm"] == "off" or chosen["device_plugin"] or chosen["auto_reset"]:
            raise InputError(
                "--dcgm-only excludes --dcgm off, --device-plugin and --auto-reset; choose one"
            )
        chosen["kernel_log"] = False  # the engine's GPUs may be another node's

    host, port = chosen["listen"]
    if chosen["demo"] and not host:
        chosen["listen"] = ("127.0.0.1", port)
    host_names = tuple(filter(None, (environ.get("NODE_NAME"), socket.gethostname())))
    chosen["slurm"] = _take_slurm(chosen, environ, host_names)
    chosen["job_folder"] = chosen.pop("hpc_job_mapping_dir")
    chosen["node_name_is_given"] = chosen["node_name"] is not None
    chosen["node_name"] = chosen["node_name"] or next(iter(host_names), "")
    chosen["state_dir"] = chosen["state_dir"] or default_state_dir(environ)
    chosen["xid_rules"] = chosen.pop("xid_actions")
    chosen["hardware"] = NativeSeries(
        chosen.pop("host_labels"), chosen.pop("owner_labels"), chosen["xid_rules"]
    )
    simulation = Path(environ[SIM_VARIABLE]).absolute() if environ.get(SIM_VARIABLE) else None
    is_simulated = bool(simulation or chosen["demo"])
    chosen["device_plugin"] = _take_plugin(chosen, is_simulated=is_simulated)
    chosen["kubernetes"] = _take_kubernetes(chosen, environ, is_simulated=is_simulated)
    repair = _take_repair(chosen, environ)
    return Settings(**chosen, repair=repair, simulation=simulation, warnings=tuple(warnings))


def given_state_dir(flags: Mapping[str, str], environ: Mapping[str, str]) -> Path | None:
    """As the agent would find it, with these flags. Raises InputError."""
    option = next(each for each in OPTIONS if each.name == "state-dir")
    chosen: Path | None = _choose(option, flags, environ, _options_in_file(flags, environ))
    return chosen


def _options_in_file(
    flags: Mapping[str, str], environ: Mapping[str, str]
) -> dict[str, tuple[str, str]]:
    if config := _choose(CONFIG, flags, environ, {}):
        # PyYAML is loaded only for those who use it.
        from gpuwarden.agent.config_file import read_config

        return read_config(config)
    return {}


def _choose(
    option: Option,
    flags: Mapping[str, str],
    environ: Mapping[str, str],
    in_file: Mapping[str, tuple[str, str]],
) -> Any:
    if option.name in flags:
        text, origin = flags[option.name], f"--{option.name}"
    elif environ.get(option.variable):
        text, origin = environ[option.variable], option.variable
    elif option.name in in_file:
        text, origin = in_file[option.name]
    elif option.default is not None:
        text, origin = option.default, option.name
    else:
        return None
    try:
        return option.parse(text.strip())
    except InputError as error:
        raise InputError(f"{origin}: {error}") from error


def _take_kubernetes(
    chosen: dict[str, Any], environ: Mapping[str, str], *, is_simulated: bool
) -> KubernetesSettings:
    # A developer's $KUBECONFIG is no wish to have a real node cordoned for a simulated GPU.
    may_inherit = not is_simulated or any(chosen[key] for key in _API_KEYS)
    path, kubeconfig = chosen.pop("kubelet_socket"), chosen.pop("kubeconfig")
    pod_labels = chosen.pop("pod_labels")
    watch_pods = chosen.pop("pod_metadata") or bool(pod_labels)
    in_pod = "KUBERNETES_SERVICE_HOST" in environ and os.access(SERVICE_ACCOUNT_TOKEN, os.R_OK)
    if may_inherit and not kubeconfig and not in_pod and environ.get("KUBECONFIG"):
        kubeconfig = Path(environ["KUBECONFIG"].partition(os.pathsep)[0])
    needs = {
        "pod metadata": watch_pods,
        "--node-events": chosen["node_events"],
        "--node-condition": chosen["node_condition"],
    }
    if any(needs.values()) and not (kubeconfig or in_pod):
        raise InputError(
            f"{max(needs, key=needs.__getitem__)} needs the API server; give --kubeconfig, or run "
            "in a pod that has a service account token"
        )
    return KubernetesSettings(
        socket=None if path == "off" else Path(path or DEFAULT_SOCKET),
        socket_is_configured=path is not None,
        # --node-name only labels the series; Kubernetes may know the node by another name.
        node=environ.get("NODE_NAME") or chosen["node_name"],
        kubeconfig=kubeconfig,
        has_api=bool(kubeconfig or in_pod),
        watch_pods=watch_pods,
        pod_labels=pod_labels,
    )


def _take_plugin(chosen: dict[str, Any], *, is_simulated: bool) -> PluginSettings | None:
    keys = ("mig_strategy", "replicas", "sharing", "rename_shared", "cdi_kind", "driver_dir")
    plugin = PluginSettings(
        folder=chosen.pop("device_plugin_dir"),
        host_root=_driver_root(chosen["host_root"], is_simulated=is_simulated),
        handover=chosen.pop("allocate_by"),
        **{key: chosen.pop(key) for key in (*keys, "mps_pipe_dir", "mps_control")},
    )
    if not chosen["device_plugin"]:
        return None
    if plugin.sharing is Sharing.MPS and plugin.replicas > MAX_MPS_CLIENTS:
        raise InputError(f"MPS serves {MAX_MPS_CLIENTS} clients at most; give fewer --replicas")
    return plugin


def _take_repair(chosen: dict[str, Any], environ: Mapping[str, str]) -> RepairSettings:
    keys = ("hooks_dir", "auto_reset", "auto_reset_limit", "auto_reset_evict")
    return RepairSettings(
        nvidia_smi=chosen.pop("nvidia_smi"),
        wait=chosen.pop("reset_wait"),
        smi_timeout=chosen.pop("reset_timeout"),
        environ=_for_other_programs(environ),
        **{key: chosen.pop(key) for key in keys},
    )


def _take_slurm(
    chosen: dict[str, Any], environ: Mapping[str, str], host_names: tuple[str, ...]
) -> SlurmSettings | None:
    given = {key: chosen.pop(key) for key in _SLURM_KEYS}
    is_configured = chosen["slurm"] == "on" or any(given.values())
    # A real node's jobs have nothing to do with the demo's GPUs.
    if chosen["slurm"] == "off" or (chosen["demo"] and not is_configured):
        return None
    return SlurmSettings(
        is_configured=is_configured,
        host_root=chosen["host_root"],
        slurm_conf=given["slurm_conf"],
        gres_conf=given["gres_conf"],
        programs=given["slurm_bin"],
        gres_map=given["gres_map"] or (),
        given_name=chosen["node_name"],
        host_names=host_names,
        environ=_for_other_programs(environ),
    )


def _for_other_programs(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: text for name, text in environ.items() if not name.startswith("GPUWARDEN_")}


def default_state_dir(environ: Mapping[str, str]) -> Path:
    if os.geteuid() == 0 or not (environ.get("XDG_STATE_HOME") or environ.get("HOME")):
        return SYSTEM_STATE_DIR
    return Path(environ.get("XDG_STATE_HOME") or f"{environ['HOME']}/.local/state", "gpuwarden")
