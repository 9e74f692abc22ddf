"""`gpuwarden serve`."""

import os
from collections.abc import Mapping

import click

from gpuwarden.agent.logs import start_logging
from gpuwarden.agent.options import CONFIG, all_options
from gpuwarden.agent.settings import SettingsSource
from gpuwarden.base.options import Option
from gpuwarden.cli.completion import Completed

_EPILOG = """Every option is also a variable (such as GPUWARDEN_STATE_DIR) and a key of the YAML
file (such as state-dir). A flag overrides a variable, and a variable overrides the file.

\b
Examples:
  gpuwarden serve --demo
  gpuwarden serve --interval 1s --devices g:0-3 --names both
"""


def _as_flag(option: Option) -> click.Option:
    if option.placeholder is None:
        switch = f"--{option.name}/--no-{option.name}"
        return click.Option([switch], default=None, help=option.help)
    default = f"  [default: {option.default}]" if option.default else ""
    return Completed([f"--{option.name}"], metavar=option.placeholder, help=option.help + default)


def serve_options() -> list[click.Parameter]:
    return [_as_flag(option) for option in (*all_options().values(), CONFIG)]


def flags_of(given: Mapping[str, str | bool | None]) -> dict[str, str]:
    """Map the name of each option that was given to its text."""
    return {key.replace("_", "-"): str(text) for key, text in given.items() if text is not None}


@click.command(params=serve_options(), epilog=_EPILOG)
def serve(**given: str | bool | None) -> None:
    """Read the GPUs and serve the metrics and the node page."""
    flags = flags_of(given)
    source = SettingsSource(flags, os.environ)
    settings = source.first
    start_logging(settings.log_format, settings.log_level)
    # Imported late, so that --help and the other commands do without asyncio.
    from gpuwarden.agent.serve import serve as run_agent
    from gpuwarden.doctor import examine

    if not settings.demo:
        run_agent(settings, source, examine)
        return
    from gpuwarden.cli.demo import running_demo

    with running_demo(settings, flags, os.environ) as simulated:
        run_agent(simulated, source, examine)
