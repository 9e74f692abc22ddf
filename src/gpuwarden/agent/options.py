"""The options of `serve`. Each is a flag, a variable and a key of the YAML file."""

import os
import re
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

from gpuwarden.base.blanks import without_blanks
from gpuwarden.base.errors import InputError
from gpuwarden.base.text import brief, quoted
from gpuwarden.integrations.kubernetes.plugin.settings import AllocateBy, MigStrategy, Sharing
from gpuwarden.integrations.slurm.gres_detail import MAX_DEVICES
from gpuwarden.model.addresses import Address, parse_device_file, parse_device_name
from gpuwarden.model.counters import Naming
from gpuwarden.model.selector import parse_selector
from gpuwarden.model.xids import parse_overrides

SHORTEST_INTERVAL = 0.2
LONGEST_INTERVAL = 3600.0
_HIGHEST_COUNT = 256
_HIGHEST_PORT = 65535
_LONGEST_DURATION = 50

_LONGEST_NAME = 512
_SECONDS = {"ms": 0.001, "s": 1.0, "m": 60.0, "h": 3600.0}
_DURATION_PART = re.compile(r"([0-9]{1,12}(?:\.[0-9]*)?|\.[0-9]+)(ms|s|m|h)")
_TAKEN_LABELS = {
    *("gpu", "UUID", "pci_bus_id", "device", "modelName", "GPU_I_PROFILE", "GPU_I_ID"),
    *("err_code", "err_msg", "nvlink", "gpu_uuid", "model_name"),
    *("namespace", "pod", "container", "pod_uid", "hpc_job"),
}


class Option(NamedTuple):
    """`parse` raises InputError. An option without a `placeholder` is a switch."""

    name: str
    placeholder: str | None
    default: str | None
    parse: Callable[[str], Any]
    help: str

    @property
    def key(self) -> str:
        return self.name.replace("-", "_")

    @property
    def variable(self) -> str:
        return f"GPUWARDEN_{self.key.upper()}"


def _address(text: str) -> tuple[str, int]:
    found = re.fullmatch(r"(?:(?:\[([^\[\]]+)\]|([^:\[\]/\s]*)):)?([0-9]{1,5})", text)
    if not found or int(found[3]) > _HIGHEST_PORT or not text.isprintable():
        raise InputError(
            f"{quoted(text)} is no address; write :9400, 127.0.0.1:9400 or [::1]:9400, "
            f"with a port up to {_HIGHEST_PORT}"
        )
    return found[1] or found[2] or "", int(found[3])


def _engine(text: str) -> str:
    if re.fullmatch(r"vsock://[0-9]{1,10}(?::[0-9]{1,10})?", text):
        return text
    address = text.removeprefix("tcp://").removeprefix("unix://")
    host = re.fullmatch(r"(?:\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9_.-]+)(?::([0-9]{1,5}))?", address)
    is_host = host and int(host[1] or 0) <= _HIGHEST_PORT
    if not (is_host or (address.startswith("/") and address.isprintable())):
        raise InputError(
            f"{quoted(text)} is no engine's address; write HOST:5555, or a socket's path"
        )
    return address


def parse_duration(text: str) -> float:
    spelled = without_blanks(text.lower())
    if len(spelled) > _LONGEST_DURATION or re.search(r"(?<![0-9.])[0-9]{13}", spelled):
        raise InputError(
            f"{quoted(text)} is no duration of up to {_LONGEST_DURATION} characters and 12 digits "
            "before a point; write 5s, 500ms or 1m"
        )
    if spelled[-1:].isdigit() and not re.search(r"[a-z]", spelled):
        spelled += "s"
    if not spelled or _DURATION_PART.sub("", spelled):
        raise InputError(f"{quoted(text)} is no duration; write 5s, 500ms or 1m")
    parts = _DURATION_PART.findall(spelled)
    return round(sum(float(number) * _SECONDS[unit] for number, unit in parts), 6)


def _timeout(text: str) -> float:
    if (seconds := parse_duration(text)) < 1:
        raise InputError(f"{brief(text)} is too short; use 1s or more")
    return seconds


def _interval(text: str) -> float:
    seconds = parse_duration(text)
    if seconds < SHORTEST_INTERVAL:
        raise InputError(
            f"{brief(text)} is too short for NVML's profiling counters; use 200ms or more"
        )
    if seconds > LONGEST_INTERVAL:
        raise InputError(
            f"{brief(text)} is more than an hour; use less, with a unit such as ms or s"
        )
    return seconds


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise InputError(f"{quoted(text)} is not a choice; use one of {', '.join(choices)}")
        return text.lower()

    return parse


def _member_of(choices: type[StrEnum]) -> Callable[[str], StrEnum]:
    return lambda text: choices(_one_of(*choices)(text))


def _count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,4}", text) or not 1 <= int(text) <= _HIGHEST_COUNT:
        raise InputError(f"{quoted(text)} is no count that fits; give 1 to {_HIGHEST_COUNT}")
    return int(text)


def _cdi_kind(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_.-]*/[A-Za-z][A-Za-z0-9_.-]*", text):
        raise InputError(f"{quoted(text)} is no CDI kind; write VENDOR/CLASS, as in nvidia.com/gpu")
    return text


def _switch(text: str) -> bool:
    yes = ("true", "yes", "on", "1")
    return _one_of(*yes, "false", "no", "off", "0")(text) in yes


def _items(text: str) -> tuple[str, ...]:
    items = tuple(dict.fromkeys(item.strip() for item in text.split(",") if item.strip()))
    if len(items) > _HIGHEST_COUNT:
        raise InputError(f"it lists over {_HIGHEST_COUNT} labels; give fewer")
    return tuple(map(_name, items))


def _name(text: str) -> str:
    """It may be repeated on every series."""
    if len(text) > _LONGEST_NAME:
        raise InputError(f"{quoted(text)} is over {_LONGEST_NAME} characters long; shorten it")
    return _filled(text)


def _label_patterns(text: str) -> tuple[str, ...]:
    for pattern in _items(text):
        if not re.fullmatch(r"[A-Za-z0-9_./*?-]+", pattern):
            raise InputError(
                f"{quoted(pattern)} is no label key; write team or app.kubernetes.io/*"
            )
    return _items(text)


def _label_names(text: str) -> tuple[str, ...]:
    names = _items(text)
    for name in names:
        if not re.fullmatch(r"(?!__)[A-Za-z_][A-Za-z0-9_]*", name):
            raise InputError(
                f"{quoted(name)} is no label name; use letters, digits and underscores"
            )
        if name in _TAKEN_LABELS or name.lower().startswith(("dcgm_", "dra_", "label_")):
            raise InputError(
                f"the label {brief(name)} has another meaning here; choose another name"
            )
    return names


def _gres_map(text: str) -> tuple[Address, ...]:
    if text.count(",") >= MAX_DEVICES:
        raise InputError(f"it lists over {MAX_DEVICES} devices; give those of this node alone")
    addresses: list[Address] = []
    for name in (each.strip() for each in text.split(",")):
        address = parse_device_name(name) or parse_device_file(name)
        if address is None:
            raise InputError(
                f"{quoted(name)} is no device; list them in Slurm's order, each as an index, "
                "index.instance, a UUID or /dev/nvidiaN"
            )
        # A slice comes once for each of its compute instances.
        if address in addresses and address.instance_id is None:
            raise InputError(f"{brief(name)} is listed twice; give each device once")
        addresses.append(address)
    return tuple(addresses)


def _filled(text: str) -> str:
    if not text or "\0" in text:
        raise InputError(f"{quoted(text)} is no value; give one, or leave the option out")
    return text


def _path(text: str) -> Path:
    return Path(_filled(text))


def _host_path(text: str) -> Path:
    if not _filled(text).startswith("/") or not text.isprintable():
        raise InputError(f"{quoted(text)} is no absolute path; give it as the host has it")
    return Path(text)


def _file(text: str) -> Path:
    if not os.path.isfile(_filled(text)):  # noqa: PTH113 (Path.is_file raises on some errors)
        raise InputError(f"{brief(text, 400)} is not a file; give one that exists")
    return Path(text)


def _folder(text: str) -> Path:
    if not os.path.isdir(_filled(text)):  # noqa: PTH112 (Path.is_dir raises on some errors)
        raise InputError(f"{brief(text, 400)} is not a folder; give one that exists")
    return Path(text)


# fmt: off
OPTIONS = (
    Option("listen", "[HOST]:PORT", ":9400", _address,
           "Where to serve. No host means every address, or loopback under --demo."),
    Option("web-config-file", "FILE", None, _path,
           "TLS and basic authentication, in the format of Prometheus's web configuration."),
    Option("web-systemd-socket", None, "false", _switch,
           "Serve on the sockets that systemd passes, instead of --listen."),
    Option("interval", "DURATION", "5s", _interval,
           "How often the GPUs are read, from 200ms to 1h."),
    Option("counters", "FILE", None, _path,
           "The fields to serve instead of the default set, in dcgm-exporter's CSV format."),
    Option("strict", None, "false", _switch,
           "Refuse a counters file with an unusable row, instead of skipping the row."),
    Option("devices", "SELECTOR", "f", parse_selector,
           "What to watch: f (everything), g[:LIST] (GPUs), i[:LIST] (slices), or UUIDs."),
    Option("names", "classic|current|both", "classic", _member_of(Naming),
           "The classic DCGM names, those of dcgm-exporter 4.9.0, or both."),
    Option("dcgm", "auto|on|off", "auto", _one_of("auto", "on", "off"),
           "Whether DCGM profiles the GPUs before Hopper. auto does where libdcgm is installed."),
    Option("dcgm-engine", "ADDRESS", None, _engine,
           "A DCGM host engine to use instead of an embedded one: HOST[:PORT] or a socket."),
    Option("dcgm-only", None, "false", _switch,
           "Take everything from DCGM, and leave this node's NVML alone."),
    Option("node-name", "NAME", None, _name,
           "This node's name. Without it: Slurm's, else NODE_NAME, else the host name."),
    Option("node-name-from-pod", None, "false", _switch,
           "Name each device's node after the pod that holds it, as Slurm in Kubernetes does."),
    Option("host-labels", "LABEL,...", "node_name,Hostname", _label_names,
           "The labels that carry the node's name on DCGM_FI_* series."),
    Option("kubelet-socket", "PATH", None, _filled,
           "The kubelet's PodResources socket, or 'off'. Without it, the usual one if it exists."),
    Option("kubeconfig", "FILE", None, _file,
           "Access to the API server. Without it: the pod's service account, else KUBECONFIG."),
    Option("pod-metadata", None, "false", _switch,
           "Watch this node's pods, for their UIDs and for each sharer's own use."),
    Option("pod-labels", "KEY,...", "", _label_patterns,
           "The pod labels to put on owners; * is a wildcard. Implies --pod-metadata."),
    Option("slurm", "auto|on|off", "auto", _one_of("auto", "on", "off"),
           "Whether to name Slurm's jobs. auto: once slurmd or a job's cgroup is found."),
    Option("slurm-conf", "FILE", None, _path,
           "slurm.conf. Without it: slurmd's, else SLURM_CONF, else the usual places."),
    Option("slurm-bin", "DIR", None, _folder,
           "The folder of scontrol and squeue, if they are not on the PATH."),
    Option("gres-conf", "FILE", None, _path,
           "gres.conf, if it is not beside slurm.conf."),
    Option("gres-map", "DEVICE,...", None, _gres_map,
           "The devices in the order of their GRES indexes, instead of what gres.conf implies."),
    Option("hpc-job-mapping-dir", "DIR", None, _path,
           "A folder with a file of job ids for each device, as dcgm-exporter reads it."),
    Option("owner-labels", None, "false", _switch,
           "Put the owner's labels on DCGM_FI_* series too, as dcgm-exporter does."),
    Option("xid-actions", "CODE=ACTION,...", "", parse_overrides,
           "Changes to the table of XIDs: none, restart_app, reset, reboot or replace."),
    Option("kernel-log", None, "true", _switch,
           "Read XIDs from the kernel log too, where that is allowed. On by default."),
    Option("node-events", None, "false", _switch,
           "Write a Kubernetes event on this node for each XID."),
    Option("node-condition", None, "false", _switch,
           "Keep this Kubernetes node's condition GPUUnhealthy up to date."),
    Option("device-plugin", None, "false", _switch,
           "Offer the healthy devices to the kubelet, in place of NVIDIA's plugin."),
    Option("device-plugin-dir", "DIR", "/var/lib/kubelet/device-plugins", _path,
           "The kubelet's folder for device plugins."),
    Option("mig-strategy", "mixed|single", "mixed", _member_of(MigStrategy),
           "Offer slices as nvidia.com/mig-PROFILE, or as nvidia.com/gpu."),
    Option("replicas", "N", "1", _count,
           "How many containers may share each device."),
    Option("sharing", "time-slicing|mps", "time-slicing", _member_of(Sharing),
           "How they share it."),
    Option("rename-shared", None, "false", _switch,
           "With replicas, end the resource names in .shared."),
    Option("allocate-by", "envvar|cdi|nodes", "envvar", _member_of(AllocateBy),
           "How a container gets its devices: NVIDIA_VISIBLE_DEVICES, CDI names or device files."),
    Option("cdi-kind", "VENDOR/CLASS", "nvidia.com/gpu", _cdi_kind,
           "The kind of the node's CDI specification, which must name devices by UUID."),
    Option("driver-dir", "DIR", None, _host_path,
           "A folder with the driver's libraries, to mount at /usr/local/nvidia in containers."),
    Option("mps-pipe-dir", "DIR", "/tmp/nvidia-mps", _host_path,
           "Where the MPS control daemon listens."),
    Option("mps-control", "FILE", "nvidia-cuda-mps-control", _filled,
           "The program that asks it."),
    Option("auto-reset", None, "false", _switch,
           "Reset a GPU whose verdict calls for it."),
    Option("auto-reset-limit", "N", "3", _count,
           "How often in a day, for each GPU."),
    Option("auto-reset-evict", None, "false", _switch,
           "Evict that GPU's pods for it, instead of waiting until they end."),
    Option("reset-wait", "DURATION", "10m", parse_duration,
           "How long a reset waits until its GPUs are free."),
    Option("reset-timeout", "DURATION", "2m", _timeout,
           "How long nvidia-smi may take."),
    Option("nvidia-smi", "FILE", None, _filled,
           "The program that resets, if it is not on the PATH."),
    Option("hooks-dir", "DIR", None, _folder,
           "Programs that stop and start the driver's other clients, each named as its client."),
    Option("host-root", "DIR", "/", _folder,
           "Where the node's proc, sys and dev folders are."),
    Option("state-dir", "DIR", None, _path,
           "Where state is kept: /var/lib/gpuwarden for root, else ~/.local/state/gpuwarden."),
    Option("log-format", "text|json", "text", _one_of("text", "json"),
           "The form of the log, which goes to standard error."),
    Option("log-level", "LEVEL", "info", _one_of("debug", "info", "warning", "error"),
           "The least that is logged: debug, info, warning or error."),
    Option("demo", None, "false", _switch,
           "Serve a simulated node with moving loads."),
)
CONFIG = Option("config", "FILE", None, _path, "A YAML file with any of these options.")
# fmt: on
