"""The command `gpuwarden config`."""

import os

import click

from gpuwarden.agent.options import CONFIG
from gpuwarden.agent.settings import load_settings, validate_settings
from gpuwarden.base.text import counted, one_line
from gpuwarden.cli.arguments import FAILED, json_option, printable
from gpuwarden.cli.json_output import to_json
from gpuwarden.cli.serve import flags_of, serve_options
from gpuwarden.integrations import Validation

_EXAMPLES = """\b
Examples:
  gpuwarden config validate /etc/gpuwarden.yaml
  gpuwarden config validate --counters counters.csv --strict
"""
_TITLES = {
    "gpus": "the GPUs",
    "dcgm": "DCGM",
    "kubelet_socket": "the kubelet",
    "listener": "the port",
    "directories": "the state and job folders",
    "local_files": "everything after the first error",
    "configmap": "the counters in the ConfigMap",
}


@click.group(epilog=_EXAMPLES)
def config() -> None:
    """Check settings without starting the agent."""


@config.command(params=serve_options(), epilog=_EXAMPLES)
@click.argument("file", required=False, type=click.Path(readable=False))
@json_option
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


def show_validation(found: Validation, path: str, *, as_json: bool) -> None:
    """Print the result, and end the command with status 1 if there is an error."""
    findings = [("error", each) for each in found.errors]
    findings += [("warning", each) for each in found.warnings]
    is_invalid = bool(found.errors)
    if as_json:
        data = {
            "path": path,
            "valid": not is_invalid,
            "diagnostics": [{"severity": level, "summary": text} for level, text in findings],
            "checked": found.checked,
            "not_checked": found.not_checked,
        }
        click.echo(to_json({"format_version": 1, "command": "config.validate", "data": data}))
    else:
        result = "invalid" if is_invalid else "valid"
        counts = f"{counted(len(found.errors), 'error')}, {counted(len(found.warnings), 'warning')}"
        click.echo(f"{printable(path) or 'settings'}: {result} ({counts})", err=is_invalid)
        for level, text in findings:
            click.echo(f"{level:<8} {one_line(text)}", err=True)
        if found.checked:
            click.echo(f"Checked: {', '.join(found.checked)}", err=is_invalid)
        left = ", ".join(_TITLES[each] for each in found.not_checked)
        click.echo(f"Not checked: {left}", err=is_invalid)
    if is_invalid:
        raise SystemExit(FAILED)
