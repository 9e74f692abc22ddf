"""Prints the doctor's findings, and writes its bundle."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby

import click
from rich.console import Console
from rich.text import Text

from gpuwarden.base.errors import InputError
from gpuwarden.base.text import one_line
from gpuwarden.cli import terminal
from gpuwarden.cli.json_output import to_json
from gpuwarden.cli.terminal import hanging, text
from gpuwarden.model.diagnosis import Area, Finding, Level

_STYLES = {Level.OK: "green", Level.NOTE: "yellow", Level.PROBLEM: "bold red"}
_HEADINGS = {Area.GPUS: "GPUs", Area.CLAIMS: "Allocations", Area.USERS: "Users of the driver"}
_INDENT = " " * 11


def show(findings: Sequence[Finding], *, as_json: bool) -> None:
    if as_json:
        click.echo(to_json({"version": 1, "findings": findings}))
    else:
        console = terminal.open_console()
        console.print(Text("\n").join(_lines(findings, console)), soft_wrap=True)


def write_bundle(bundle: object, name: str) -> None:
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
    click.echo(
        f"gpuwarden: wrote {one_line(name)}; it names this node, its pods and its jobs", err=True
    )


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
