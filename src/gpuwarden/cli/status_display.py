"""Prints the table of `gpuwarden status`, once or live."""

import contextlib
import signal
import time
from collections.abc import Callable, Generator, Iterator

import click
from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from gpuwarden.base.errors import InputError
from gpuwarden.cli import terminal
from gpuwarden.cli.arguments import warn
from gpuwarden.cli.client import Client
from gpuwarden.cli.json_output import to_json
from gpuwarden.cli.terminal import STYLES, can_draw, hanging, text
from gpuwarden.model import status_words as words
from gpuwarden.model.control import ShownStatus, ShowStatus
from gpuwarden.model.status import DeviceStatus, GpuStatus, NodeStatus

_PERIOD = 1.0
_NAME, _ACTIVITY_BAR, _MEMORY_BAR, _MEMORY = 14, 8, 5, 13
_HEADINGS = "  ID SLICE       ACTIVITY       MEMORY               OWNER"
_INDENT = " " * 5
_WIDEST = 80


def show(client: Client, *, as_json: bool) -> NodeStatus:
    with client.with_or_without_agent():
        status = _ask(client)
    if as_json:
        click.echo(to_json(status))
    else:
        _print(terminal.open_console(), status)
    return status


def watch(client: Client, *, as_json: bool) -> None:
    """Show the status every second, until the user interrupts."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the screen is restored
    with (
        contextlib.suppress(KeyboardInterrupt),
        _display(terminal.open_console(), as_json=as_json) as display,
        contextlib.closing(_statuses(client)) as statuses,
    ):
        for status in statuses:
            display(status)
            time.sleep(_PERIOD)


def _statuses(client: Client) -> Generator[NodeStatus | str, None, None]:
    """Yield the status again and again, or the reason why there is none."""
    with client.with_or_without_agent():
        yield _ask(client)
        # Close the driver as soon as an agent or a repair starts.
        while client.is_still_alone:
            yield _ask(client)
    # Do not open the driver again if that agent stops, since it may stop for a driver upgrade.
    while True:
        try:
            yield _ask(client)
        except InputError as error:
            yield str(error)


@contextlib.contextmanager
def _display(console: Console, *, as_json: bool) -> Iterator[Callable[[NodeStatus | str], None]]:
    def append(status: NodeStatus | str) -> None:
        if isinstance(status, str):
            warn(status)
        elif as_json:
            click.echo(to_json(status, indent=None))
        else:
            _print(console, status)
            console.line()

    if as_json or not console.is_terminal or console.is_dumb_terminal:
        yield append
        return
    with Live(console=console, screen=True, auto_refresh=False, redirect_stdout=False) as live:
        yield lambda status: live.update(Group(*_screenful(console, status)), refresh=True)


def _screenful(console: Console, status: NodeStatus | str) -> list[Text]:
    if isinstance(status, str):
        return [terminal.text(f"No values: {status}", "bold red")]
    lines, room = list(_lines(status, console)), console.height
    if len(lines) > room:
        lines[room - 1 :] = [Text(f"{len(lines) - room + 1} more lines do not fit.", "reverse")]
    return lines


def _ask(client: Client) -> NodeStatus:
    return client.ask(ShowStatus(), ShownStatus).status


def _print(console: Console, status: NodeStatus) -> None:
    console.print(Text("\n").join(_lines(status, console)), soft_wrap=True)


def _lines(status: NodeStatus, console: Console) -> Iterator[Text]:
    facts = (
        status.driver_version and f"driver {status.driver_version}",
        status.simulated and "simulated",
        not status.from_agent and "without an agent",
        time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(status.time)),
        words.age(status),
    )
    details = text("  " + ", ".join(each for each in facts if each), "dim")
    yield from hanging(console, "", Text.assemble(text(status.node_name, "bold"), details))
    if status.problem:
        yield from hanging(console, "", text(f"No values: {status.problem}", "bold red"))
    yield from _issues(words.automation_notes(status), console, "")
    if state := words.node_state(status):
        yield _heading("The node itself", "", state, console)
        yield from _issues(words.health_issues(status.node_issues), console, "  ! ")
    for missing in status.missing_gpus:
        name = f"GPU {missing.pci_bus_id}  {missing.model or ''}"
        yield _heading(name, "", words.missing_state(missing), console)
        yield from _issues(words.health_issues(missing.issues), console, "  ! ")
    if status.gpus:
        yield text(_HEADINGS, "dim")
    for gpu in status.gpus:
        yield from _gpu(gpu, console, says_why=not status.problem)
    yield from _footer(status, console)


def _heading(name: str, figures: str, state: words.Phrase, console: Console) -> Text:
    right = Text.assemble(figures, "  ", text(f"{state.text:<17}", STYLES[state.severity]))
    left = text(name, "bold")
    room = max(6, min(console.width, _WIDEST) - len(right))
    left.truncate(room, overflow="ellipsis" if can_draw() else "crop", pad=True)
    (line := Text.assemble(left, right)).rstrip()
    return line


def _gpu(gpu: GpuStatus, console: Console, *, says_why: bool) -> Iterator[Text]:
    state = words.gpu_state(gpu)
    degrees = words.UNKNOWN if gpu.temperature_celsius is None else f"{gpu.temperature_celsius:.0f}"
    unit = "°C" if can_draw() else "C"
    figures = f"{words.power(gpu):>12} {degrees:>3} {unit}" if gpu.up else ""
    name = f"GPU {gpu.index}  {gpu.model or ''}{', MIG' if gpu.mig else ''}"
    yield _heading(name, figures, state, console)
    if gpu.problem and says_why:
        yield from hanging(console, "  ! ", text(gpu.problem, STYLES[state.severity]))
    yield from _issues(words.issues(gpu), console, "  ! ")
    if gpu.mig is False or gpu.owners:
        yield from _device("   whole", gpu, console)
    elif gpu.mig and not gpu.slices:
        yield text(f"{_INDENT}no slices to show", "dim")
    for part in gpu.slices:
        yield from _device(f"{part.instance_id:>2} {part.profile}", part, console)
        yield from _issues(words.issues(part), console, f"{_INDENT}! ")


def _issues(issues: list[words.Phrase], console: Console, lead: str) -> Iterator[Text]:
    for issue, severity in issues:
        yield from hanging(console, lead, text(issue, STYLES[severity]))


def _device(name: str, device: DeviceStatus, console: Console) -> Iterator[Text]:
    mark = "~" if device.activity_source == "utilization" else ""
    line = Text.assemble(
        text(f"  {name:<{_NAME}} "),
        _bar(device.activity_ratio, _ACTIVITY_BAR, "blue"),
        f"{mark + words.activity(device):>6} ",
        _bar(words.memory_ratio(device), _MEMORY_BAR, "magenta"),
        f" {words.memory(device):>{_MEMORY}}  ",
    )
    holders = [text(each, "" if device.owners else "dim") for each in words.holders(device)]
    beside = len(line)
    # If a name does not fit into its column, the names get lines of their own.
    if all(beside + each.cell_len <= console.width for each in holders):
        yield line + (holders[0] if holders else text(words.UNKNOWN, "dim"))
        yield from (Text.assemble(" " * beside, each) for each in holders[1:])
        return
    line.rstrip()
    yield line
    for each in holders:
        yield from hanging(console, f"{_INDENT}{'└' if can_draw() else '`'} ", each)


def _bar(ratio: float | None, width: int, style: str) -> Text:
    if ratio is None:  # an empty bar would read as idle
        return Text(" " * width)
    full, empty = "█·" if can_draw() else "#."
    filled = round(min(1.0, ratio) * width)
    return Text.assemble((full * filled, style), (empty * (width - filled), "dim"))


def _footer(status: NodeStatus, console: Console) -> Iterator[Text]:
    sources = []
    for source in status.sources:
        state, severity = words.source_state(source)
        sources.append(text(source.name + ("" if source.up else f" {state}"), STYLES[severity]))
    yield Text()
    if sources:
        yield from hanging(console, "Sources: ", Text(", ").join(sources))
    if status.unresolved_claims:
        yield text(f"{words.unresolved_note(status)}.", "yellow")
    if any(gpu.activity_source == "utilization" for gpu in status.gpus):
        yield text("~ marks utilisation, which is shown for GPUs without profiling.", "dim")
    yield text("If something is missing, run 'gpuwarden doctor' to find out why.", "dim")
