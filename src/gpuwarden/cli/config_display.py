"""Prints the result of `config validate`, in the same formats as dcgm-exporter."""

import click

from gpuwarden.agent.validation import Validation
from gpuwarden.base.text import one_line
from gpuwarden.cli.arguments import FAILED
from gpuwarden.cli.json_output import to_json

_TITLES = {
    "gpus": "the GPUs",
    "dcgm": "DCGM",
    "kubelet_socket": "the kubelet",
    "listener": "the port",
    "directories": "the state and job folders",
    "local_files": "everything after the first error",
    "configmap": "the counters in the ConfigMap",
}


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
        counts = f"{_counted(found.errors, 'error')}, {_counted(found.warnings, 'warning')}"
        click.echo(f"{one_line(path) or 'settings'}: {result} ({counts})", err=is_invalid)
        for level, text in findings:
            click.echo(f"{level:<8} {one_line(text)}", err=True)
        if found.checked:
            click.echo(f"Checked: {', '.join(found.checked)}", err=is_invalid)
        left = ", ".join(_TITLES[each] for each in found.not_checked)
        click.echo(f"Not checked: {left}", err=is_invalid)
    if is_invalid:
        raise SystemExit(FAILED)


def _counted(findings: list[str], noun: str) -> str:
    return f"1 {noun}" if len(findings) == 1 else f"{len(findings)} {noun}s"
