"""The command `gpuwarden doctor`."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby

import click
from rich.console import Console
from rich.text import Text

from gpuwarden.base.errors import InputError
from gpuwarden.cli import terminal
from gpuwarden.cli.arguments import FAILED, agent_options, json_option, warn
from gpuwarden.cli.client import AgentClient
from gpuwarden.cli.completion import Completed
from gpuwarden.cli.json_output import to_json
from gpuwarden.cli.terminal import hanging, text
from gpuwarden.model.control import Diagnose, Diagnosed
from gpuwarden.model.diagnosis import Area, Finding, Level

_STYLES = {Level.OK: "green", Level.NOTE: "yellow", Level.PROBLEM: "bold red"}
_HEADINGS = {Area.GPUS: "GPUs", Area.CLAIMS: "Allocations", Area.USERS: "Users of the driver"}
_INDENT = " " * 11
_EPILOG = """The exit status is 0 if there is no problem, 1 if there is one, and 2 if the checks
could not run.

\b
Examples:
  gpuwarden doctor
  gpuwarden doctor --json | jq '.findings[] | select(.level == "problem")'
  gpuwarden doctor --bundle bundle.json
"""


@click.command(epilog=_EPILOG)
@json_option
@click.option(
    "--bundle",
    metavar="FILE",
    cls=Completed,
    help="Also write the data for a bug report to a new file. With -, print only that data.",
)
@agent_options
def doctor(as_json: bool, bundle: str | None, state_dir: str | None, config: str | None) -> None:
    """Explain what is missing on this node, and what to do about it.

    This asks the running agent, or reads the GPUs directly if there is none.
    """
    if bundle not in (None, "-") and os.path.lexists(bundle or ""):
        raise InputError(f"{bundle} already exists; name a new file")
    with AgentClient(state_dir, config, read_only=True).with_or_without_agent() as client:
        reply = client.ask(Diagnose(with_bundle=bundle is not None), Diagnosed)
    if bundle != "-":
        _show(reply.findings, as_json=as_json)
    if bundle is not None:
        _write_bundle(reply.bundle, bundle)
    if any(finding.level is Level.PROBLEM for finding in reply.findings):
        raise SystemExit(FAILED)


def _show(findings: Sequence[Finding], *, as_json: bool) -> None:
    if as_json:
        click.echo(to_json({"version": 1, "findings": findings}))
    else:
        console = terminal.open_console()
        console.print(Text("\n").join(_lines(findings, console)), soft_wrap=True)


def _write_bundle(bundle: object, name: str) -> None:
    """Write to a new file that only this user can read, or to - for stdout. Raises InputError."""
    content = to_json(bundle, indent=1)
    if name == "-":
        click.echo(content)
        return
    try:
        with os.fdopen(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            file.write(content + "\n")
    except OSError as error:
        raise InputError(
            f"cannot write {name}: {error.strerror}; name a new file in a writable folder, or -"
        ) from error
    warn(f"wrote {name}; it names this node, its pods and its jobs")


def _lines(findings: Sequence[Finding], console: Console) -> Iterator[Text]:
    for area, group in groupby(findings, lambda finding: finding.area):
        yield text(_HEADINGS.get(area, area.capitalize()), "bold")
        for each in group:
            yield from hanging(
                console, text(f"  {each.level:<9}", _STYLES[each.level]), text(each.text)
            )
            for number, step in enumerate(each.steps, 1):
                yield from hanging(console, f"{_INDENT}{number}. ", text(step))
            if each.remedy:
                yield from hanging(console, f"{_INDENT}-> ", text(each.remedy, "cyan"))
    counts = Counter(finding.level for finding in findings)
    yield Text()
    yield text(f"Problems: {counts[Level.PROBLEM]}. Notes: {counts[Level.NOTE]}.", "bold")
