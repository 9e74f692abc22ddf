"""Checks settings and the files that they name, without starting anything."""

from collections.abc import Callable

from gpuwarden.agent.settings import Settings
from gpuwarden.base.errors import InputError
from gpuwarden.integrations import Validation as Validation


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
