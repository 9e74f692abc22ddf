"""The options of `serve` that belong to no integration, and the list of all options."""

import re
from pathlib import Path

from gpuwarden.agent import registry
from gpuwarden.base import options as parse
from gpuwarden.base.durations import parse_duration
from gpuwarden.base.errors import InputError
from gpuwarden.base.options import Option
from gpuwarden.base.text import brief, quoted
from gpuwarden.model.counters import Naming
from gpuwarden.model.fencing import parse_limit
from gpuwarden.model.health import Action
from gpuwarden.model.selector import parse_selector
from gpuwarden.model.xids import parse_overrides

SHORTEST_INTERVAL = 0.2
LONGEST_INTERVAL = 3600.0
_TAKEN_LABELS = {
    *("gpu", "UUID", "pci_bus_id", "device", "modelName", "GPU_I_PROFILE", "GPU_I_ID"),
    *("err_code", "err_msg", "nvlink", "gpu_uuid", "model_name"),
    *("namespace", "pod", "container", "pod_uid", "hpc_job"),
}


def all_options() -> dict[str, Option]:
    """Return the agent's own options and those of every integration, by name."""
    added = (option for each in registry.INTEGRATIONS for option in each.options)
    return {option.name: option for option in (*_OPTIONS, *added)}


def _engine(given: str) -> str:
    if re.fullmatch(r"vsock://[0-9]{1,10}(?::[0-9]{1,10})?", given):
        return given
    address = given.removeprefix("tcp://").removeprefix("unix://")
    host = re.fullmatch(r"(?:\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9_.-]+)(?::([0-9]{1,5}))?", address)
    is_host = host and int(host[1] or 0) <= parse.MAX_PORT
    if not (is_host or (address.startswith("/") and address.isprintable())):
        raise InputError(
            f"{quoted(given)} is not an engine's address; write HOST:5555, or a socket's path"
        )
    return address


def _issue_actions(given: str) -> dict[str, Action]:
    if not given:
        return {}
    # The checks are loaded only for those who name one.
    from gpuwarden.health.actions import parse_issue_actions
    from gpuwarden.health.reasons import builtin_reasons
    from gpuwarden.repair.procedures import reset_verify

    added = (reason for each in registry.INTEGRATIONS for reason in each.issue_reasons)
    of_resets = (each.reason for each in reset_verify.FAULTS)
    return parse_issue_actions(given, builtin_reasons().union(added, of_resets))


def _program(given: str) -> Path:
    """Parse a program's path. One that cannot run is reported only when it is needed."""
    if "/" not in given.partition(" ")[0] or " -" in given:
        raise InputError(
            f"{quoted(given)} is not a program's path; put the command in a script, and give the "
            "script's path"
        )
    return parse.path(given).absolute()


def _timeout(given: str) -> float:
    if (seconds := parse_duration(given)) < 1:
        raise InputError(f"{brief(given)} is too short; use 1s or more")
    return seconds


def _interval(given: str) -> float:
    seconds = parse_duration(given)
    if seconds < SHORTEST_INTERVAL:
        raise InputError(
            f"{brief(given)} is too short for NVML's profiling counters; use 200ms or more"
        )
    if seconds > LONGEST_INTERVAL:
        raise InputError(
            f"{brief(given)} is more than an hour; use less, with a unit such as ms or s"
        )
    return seconds


def _label_names(given: str) -> tuple[str, ...]:
    names = parse.labels(given)
    for label in names:
        if not re.fullmatch(r"(?!__)[A-Za-z_][A-Za-z0-9_]*", label):
            raise InputError(
                f"{quoted(label)} is not a label name; use letters, digits and underscores"
            )
        if label in _TAKEN_LABELS or label.lower().startswith(("dcgm_", "dra_", "label_")):
            raise InputError(f"the label {brief(label)} already has a meaning; choose another name")
    return names


# fmt: off
_OPTIONS = (
    Option("interval", "DURATION", "5s", _interval,
           "How often the GPUs are read, from 200ms to 1h."),
    Option("counters", "FILE", None, parse.path,
           "The fields to serve instead of the default set, in dcgm-exporter's CSV format."),
    Option("strict", None, "false", parse.switch,
           "Refuse a counters file with an unusable row, instead of skipping the row."),
    Option("devices", "SELECTOR", "f", parse_selector,
           "What to watch: f (everything), g[:LIST] (GPUs), i[:LIST] (slices), or UUIDs."),
    Option("names", "classic|current|both", "classic", parse.member_of(Naming),
           "Which metric names to serve: the classic ones, those of dcgm-exporter 4.9.0, or both."),
    Option("dcgm", "auto|on|off", "auto", parse.one_of("auto", "on", "off"),
           "Whether DCGM profiles GPUs older than Hopper. With 'auto', it does if installed."),
    Option("dcgm-engine", "ADDRESS", None, _engine,
           "A DCGM host engine to use instead of an embedded one: HOST[:PORT] or a socket."),
    Option("dcgm-only", None, "false", parse.switch,
           "Read everything from DCGM, and never open this node's NVML."),
    Option("node-name", "NAME", None, parse.name,
           "This node's name. The default is Slurm's name, else NODE_NAME, else the host name."),
    Option("host-labels", "LABEL,...", "node_name,Hostname", _label_names,
           "The labels that carry the node's name on DCGM_FI_* series."),
    Option("owner-labels", None, "false", parse.switch,
           "Put the owner's labels on DCGM_FI_* series too, as dcgm-exporter does."),
    Option("usage", None, "true", parse.switch,
           "Keep a record of what each owner uses, and counters for each team. On by default."),
    Option("usage-max-age", "DURATION", "90d", _timeout,
           "How long a usage record is kept after its end."),
    Option("usage-max-mib", "N", "128", parse.count,
           "How many MiB the usage records may take. The oldest are deleted first."),
    Option("owner-totals", None, "false", parse.switch,
           "Serve each job's and pod's totals, which makes 'report job' and 'report pod' exact."),
    Option("xid-actions", "CODE=ACTION,...", "", parse_overrides,
           "Change an XID's remedy to none, restart_app, inspect, reset, reboot or replace."),
    Option("issue-actions", "REASON=ACTION,...", "", _issue_actions,
           "Change the remedy of any health issue, such as power_brake=reboot."),
    Option("expect-gpus", "N", None, parse.count,
           "How many GPUs the node should have. With fewer, the node is unhealthy."),
    Option("kernel-log", None, "true", parse.switch,
           "Read XIDs from the kernel log too, where that is allowed. On by default."),
    Option("auto-reset", None, "false", parse.switch,
           "Reset a GPU automatically when a health issue calls for a reset."),
    Option("auto-reset-limit", "N", "3", parse.count,
           "How many automatic resets each GPU may have in 24 hours."),
    Option("auto-reset-evict", None, "false", parse.switch,
           "Evict a GPU's pods for an automatic reset, instead of waiting until they end."),
    Option("quarantine", None, "false", parse.switch,
           "Keep new work off whatever is unhealthy, for as long as it is."),
    Option("quarantine-limit", "N|PERCENT", "10%", parse_limit,
           "How many of the fleet's GPU nodes may be under automatic fences or repairs at once."),
    Option("pause-file", "FILE", None, parse.path,
           "While this file exists, nothing is fenced or repaired automatically."),
    Option("fence-command", "FILE", None, _program,
           "A program that keeps work off GPUs, for a scheduler that gpuwarden does not know."),
    Option("verify-command", "FILE", None, _program,
           "A program that must pass after a reset, before the GPU gets work again."),
    Option("verify-timeout", "DURATION", "15m", _timeout,
           "How long --verify-command may take for one GPU."),
    Option("auto-reboot", None, "false", parse.switch,
           "Have the node rebooted when an issue calls for it, at most once a day."),
    Option("reboot-command", "FILE", None, _program,
           "A program that reboots the node, for --auto-reboot without Slurm."),
    Option("reset-wait", "DURATION", "10m", parse_duration,
           "How long a reset waits until its GPUs are free."),
    Option("reset-timeout", "DURATION", "2m", _timeout,
           "How long nvidia-smi may take to reset a GPU."),
    Option("nvidia-smi", "FILE", None, parse.text,
           "The nvidia-smi that resets GPUs, if it is not on the PATH."),
    Option("hooks-dir", "DIR", None, parse.existing_folder,
           "A folder of hooks, which stop and start programs that keep the driver open."),
    Option("restore-layout", None, "false", parse.switch,
           "After a reboot, put back the MIG layouts that gpuwarden applied last."),
    Option("host-root", "DIR", "/", parse.existing_folder,
           "The folder in which the node's proc, sys and dev are mounted."),
    Option("state-dir", "DIR", None, parse.path,
           "The state folder: /var/lib/gpuwarden for root, else ~/.local/state/gpuwarden."),
    Option("log-format", "text|json", "text", parse.one_of("text", "json"),
           "The format of the log, which goes to standard error."),
    Option("log-level", "LEVEL", "info", parse.one_of("debug", "info", "warning", "error"),
           "The lowest level that is logged: debug, info, warning or error."),
    Option("demo", None, "false", parse.switch,
           "Serve a simulated node with moving loads."),
)
CONFIG = Option("config", "FILE", None, parse.path, "A YAML file with any of these options.")
# fmt: on
