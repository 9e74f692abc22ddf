"""The command `gpuwarden config`."""

import os

import click

from gpuwarden.agent.options import CONFIG
from gpuwarden.agent.settings import load_settings
from gpuwarden.agent.validation import validate_settings
from gpuwarden.cli.config_display import show_validation
from gpuwarden.cli.serve import flags_of, serve_options

_EXAMPLES = """\b
Examples:
  gpuwarden config validate /etc/gpuwarden.yaml
  gpuwarden config validate --counters counters.csv --strict
"""


@click.group(epilog=_EXAMPLES)
def config() -> None:
    """Check settings without starting the agent."""


@config.command(params=serve_options(), epilog=_EXAMPLES)
@click.argument("file", required=False, type=click.Path(readable=False))
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def validate(file: str | None, as_json: bool, **given: str | bool | None) -> None:
    """Check the options, variables and files that 'gpuwarden serve' would be given.

    FILE is the same as --config FILE. This opens no port and touches no GPU. The exit status is 1
    if the agent would refuse to start.
    """
    flags = flags_of(given)
    if file is not None and flags.setdefault(CONFIG.name, file) != file:
        raise click.UsageError("FILE and --config name different files; give one.")
    path = flags.get(CONFIG.name) or os.environ.get(CONFIG.variable, "")
    found = validate_settings(lambda: load_settings(flags, os.environ))
    show_validation(found, path, as_json=as_json)
