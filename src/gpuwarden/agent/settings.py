"""The agent's settings: a flag overrides a variable, which overrides the file."""

import os
import socket
from collections.abc import Callable, Container, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

from msgspec import Struct, convert
from msgspec.structs import replace

from gpuwarden.agent import registry
from gpuwarden.agent.options import CONFIG, all_options
from gpuwarden.base.errors import InputError, located
from gpuwarden.base.options import Option
from gpuwarden.base.text_files import read_text
from gpuwarden.health.actions import Overrides
from gpuwarden.host.device_files import names_all_gpus, names_some_gpus
from gpuwarden.integrations import Environment, Integration, Validation
from gpuwarden.metrics.hardware import HardwareSeries, NativeSeries
from gpuwarden.model.counters import Counter, apply_naming, default_counters
from gpuwarden.model.counters_csv import parse_counters
from gpuwarden.model.selector import Selector
from gpuwarden.repair.settings import RepairSettings
from gpuwarden.usage.settings import UsageSettings

SIM_VARIABLE = "GPUWARDEN_SIM"
SYSTEM_STATE_DIR = Path("/var/lib/gpuwarden")
# The options that are settings as they are.
_PLAIN_KEYS = (
    *("interval", "strict", "devices", "dcgm", "dcgm_engine", "dcgm_only"),
    *("host_root", "log_format", "log_level", "demo", "expect_gpus", "kernel_log"),
)
_Integration = TypeVar("_Integration", bound=Integration)


class Settings(Struct, frozen=True, kw_only=True):
    """The parsed options. Each integration keeps its own."""

    interval: float
    counters: tuple[Counter, ...]
    strict: bool
    devices: Selector
    dcgm: str
    dcgm_engine: str | None
    dcgm_only: bool
    # A scheduler may have another name for the node, unless --node-name is given.
    node_name: str
    hardware: HardwareSeries
    overrides: Overrides
    expect_gpus: int | None
    # Whether the agent's container was asked for with only some of the node's GPUs, or with all.
    has_some_gpus: bool
    wants_all_gpus: bool
    kernel_log: bool
    repair: RepairSettings
    usage: UsageSettings
    integrations: tuple[Integration, ...]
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
    # For the demo, which commands must find although its state folder is temporary.
    socket_dir: Path | None = None

    @property
    def driver_root(self) -> Path:
        """Where the driver's files and the kernel log are. A simulated machine has its own."""
        is_given = self.host_root != Path("/")
        return self.host_root if is_given else self.simulation or self.host_root

    def integration(self, kind: type[_Integration]) -> _Integration:
        return next(each for each in self.integrations if isinstance(each, kind))

    def with_integration(self, new: Integration) -> Self:
        """Return a copy in which `new` replaces the integration of its kind."""
        changed = (new if type(each) is type(new) else each for each in self.integrations)
        return replace(self, integrations=tuple(changed))

    def state_file(self, name: str) -> Path:
        return self.state_dir / state_file_name(name, is_simulated=bool(self.simulation))


def state_file_name(name: str, *, is_simulated: bool) -> str:
    """Name a state file. A simulated node has its own, apart from a real agent's."""
    return f"{name}{'.simulated' if is_simulated else ''}.json"


def _driver_root(host_root: Path, *, is_simulated: bool) -> Path:
    """Give a simulated machine an empty root, since this host's driver is not its own."""
    return Path(os.devnull) if is_simulated and host_root == Path("/") else host_root


class SettingsSource:
    """Where the settings come from, so that they can be read again. Raises InputError."""

    def __init__(self, flags: Mapping[str, str], environ: Mapping[str, str]) -> None:
        self._flags, self._environ = dict(flags), dict(environ)
        self.paths: list[Path] = []
        self.first = self.read()

    def read(self) -> Settings:
        flags, environ = self._flags, self._environ
        in_file, options = _options_in_file(flags, environ), all_options().values()
        values = {option.key: _choose(option, flags, environ, in_file) for option in options}
        given = {e.key for e in options if e.name in {*flags, *in_file} or environ.get(e.variable)}
        # Before the counters are read, so that a bad file is watched until it is good.
        named = (_choose(CONFIG, flags, environ, {}), values["counters"])
        self.paths = [path for path in named if path]
        return _settings_of(values, given, environ)


def load_settings(flags: Mapping[str, str], environ: Mapping[str, str]) -> Settings:
    """Read the settings once. `flags` has the text of each option by name. Raises InputError."""
    return SettingsSource(flags, environ).first


def validate_settings(read: Callable[[], Settings]) -> Validation:
    """Read the settings, up to their first error, and have each integration check its files."""
    found = Validation([], [], [], ["gpus", "dcgm", "kubelet_socket", "listener", "directories"])
    try:
        settings = read()
    except InputError as error:
        found.errors.append(str(error))
        found.not_checked.append("local_files")
        return found
    found.warnings.extend(settings.warnings)
    found.checked.append("settings")
    if settings.counters:
        found.checked.append("counters")
    for integration in settings.integrations:
        integration.validate(found)
    return found


def _settings_of(
    values: dict[str, Any], given: Container[str], environ: Mapping[str, str]
) -> Settings:
    counters, warnings = default_counters(), list[str]()
    if path := values["counters"]:
        counters, warnings = parse_counters(
            read_text(path),
            str(path),
            strict=values["strict"],
            entity_fields=registry.entity_fields,
        )
    if values["dcgm_only"] and (values["dcgm"] == "off" or values["auto_reset"]):
        raise InputError("--dcgm-only excludes --dcgm off and --auto-reset; choose one")
    if values["dcgm_only"] and values["quarantine"]:
        raise InputError("--dcgm-only excludes --quarantine; choose one")
    if values["auto_reboot"] and not values["quarantine"]:
        raise InputError("--auto-reboot needs the node to be fenced first; give --quarantine too")

    simulation = Path(environ[SIM_VARIABLE]).absolute() if environ.get(SIM_VARIABLE) else None
    is_simulated = bool(simulation or values["demo"])
    values["state_dir"] = values["state_dir"] or default_state_dir(environ)
    if values["owner_totals"] and not values["usage"]:
        raise InputError("--owner-totals needs the usage records; leave out --no-usage")
    is_asked_for = "usage" in given or values["owner_totals"]
    environment = Environment(
        environ,
        {name: text for name, text in environ.items() if not name.startswith("GPUWARDEN_")},
        given,
        tuple(filter(None, (environ.get("NODE_NAME"), socket.gethostname()))),
        _driver_root(values["host_root"], is_simulated=is_simulated),
        is_simulated,
    )
    overrides = Overrides.join(values["xid_actions"], values["issue_actions"])
    integrations = tuple(each.configure(values, environment) for each in registry.INTEGRATIONS)
    if not values["counters"]:
        counters += [counter for each in integrations for counter in each.default_counters()]
    return Settings(
        **{key: values[key] for key in _PLAIN_KEYS},
        counters=tuple(apply_naming(counters, values["names"])),
        hardware=NativeSeries(values["host_labels"], values["owner_labels"], overrides.xids),
        node_name=values["node_name"] or next(iter(environment.host_names), ""),
        overrides=overrides,
        has_some_gpus=names_some_gpus(environ),
        wants_all_gpus=names_all_gpus(environ),
        repair=convert(values | {"environ": environment.program_variables}, RepairSettings),
        usage=convert(values | {"is_asked_for": is_asked_for}, UsageSettings),
        integrations=integrations,
        state_dir=values["state_dir"],
        simulation=simulation,
        warnings=tuple(warnings),
    )


def given_state_dir(flags: Mapping[str, str], environ: Mapping[str, str]) -> Path | None:
    """Return the state folder that an option names, if any. Raises InputError."""
    option = all_options()["state-dir"]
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
    with located(origin):
        return option.parse(text.strip())


def default_state_dir(environ: Mapping[str, str]) -> Path:
    if os.geteuid() == 0 or not (environ.get("XDG_STATE_HOME") or environ.get("HOME")):
        return SYSTEM_STATE_DIR
    return Path(environ.get("XDG_STATE_HOME") or f"{environ['HOME']}/.local/state", "gpuwarden")
