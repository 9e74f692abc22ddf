"""Checks settings and the files that they name, without starting anything."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from gpuwarden.agent.settings import Settings
from gpuwarden.base.errors import InputError
from gpuwarden.base.yaml_files import read_yaml
from gpuwarden.integrations.slurm.conf_syntax import ConfError, ConfReader
from gpuwarden.integrations.web.access_control import AccessControl
from gpuwarden.integrations.web.config_file import WebFile


class Validation(NamedTuple):
    """An error would stop the agent from starting. A warning would not."""

    errors: list[str]
    warnings: list[str]
    checked: list[str]
    not_checked: list[str]


def validate_settings(read: Callable[[], Settings]) -> Validation:
    """Reading the settings stops at their first error."""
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
    if path := settings.web_config_file:
        found.checked.append("web configuration")
        try:
            config = WebFile(path).read()
            try:
                AccessControl().load(config)
            except InputError as error:
                raise InputError(f"{path}: {error}") from error
            found.warnings.extend(f"{path}: {each}" for each in config.warnings)
            if not (config.tls or config.users):
                found.warnings.append(f"{path} asks for neither TLS nor passwords")
        except InputError as error:
            found.errors.append(str(error))
    # The agent starts without these, and shows their source as down.
    for title, parse in _schedulers_files(settings):
        found.checked.append(f"syntax of {title}")
        try:
            parse()
        except (InputError, ConfError) as error:
            found.warnings.append(str(error))
    return found


def _schedulers_files(settings: Settings) -> Iterator[tuple[str, Callable[[], object]]]:
    if kubeconfig := settings.kubernetes.kubeconfig:
        yield "the kubeconfig", lambda: read_yaml(kubeconfig.expanduser())
    if slurm := settings.slurm:
        reader = ConfReader()  # gres.conf's includes may need slurm.conf's cluster name
        if slurm_conf := slurm.slurm_conf:
            yield "slurm.conf", lambda: reader.lines(slurm_conf)
        if gres_conf := slurm.gres_conf:
            yield "gres.conf", lambda: reader.lines(gres_conf)
