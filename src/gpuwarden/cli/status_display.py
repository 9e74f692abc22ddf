"""Prints the table of `gpuwarden status`, once or live."""

import contextlib
import signal
import time
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple

import click
from msgspec.structs import asdict, replace
from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from gpuwarden.base.errors import InputError
from gpuwarden.cli import terminal
from gpuwarden.cli.arguments import can_draw, warn
from gpuwarden.cli.client import AgentClient
from gpuwarden.cli.json_output import to_json
from gpuwarden.cli.status_processes import CommandLines, ProcessTable, in_order
from gpuwarden.cli.terminal import STYLES, bar, fit, format_activity, hanging, text
from gpuwarden.model import status_words as words
from gpuwarden.model.control import ShownStatus, ShowStatus
from gpuwarden.model.processes import ProcessList
from gpuwarden.model.status import DeviceStatus, GpuStatus, NodeStatus, SliceStatus

_PERIOD = 1.0
_ACTIVITY_BAR, _MEMORY_BAR, _STATE = 8, 5, 17
_NARROWEST_NAME, _WIDEST_NAME, _NARROWEST_MEMORY = 14, 32, 13
_INDENT = " " * 5
_WIDEST, _UNCUT = 80, 2**15


class _Widths(NamedTuple):
    """Of the columns that grow with their longest entry."""

    name: int
    memory: int


class StatusDisplay:
    """Asks for the status and prints it. JSON always has the processes, but no commands unasked."""

    def __init__(self, client: AgentClient, *, as_json: bool, with_commands: bool) -> None:
        self._client, self._as_json = client, as_json
        self._request = ShowStatus(with_processes=as_json or with_commands)
        self._command_lines = CommandLines() if with_commands else None
        self._console = terminal.open_console()

    def show(self) -> NodeStatus:
        with self._client.with_or_without_agent():
            shown = self._ask()
        self._print(shown, indent=2)
        return shown.status

    def watch(self) -> None:
        """Show the status every second, until the user interrupts."""
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the screen is restored
        with (
            contextlib.suppress(KeyboardInterrupt),
            self._display() as display,
            contextlib.closing(self._statuses()) as statuses,
        ):
            for status in statuses:
                display(status)
                time.sleep(_PERIOD)

    def _ask(self) -> ShownStatus:
        shown = self._client.ask(self._request, ShownStatus)
        if self._command_lines:
            return replace(shown, process_list=self._command_lines.add_to(shown.process_list))
        return shown

    def _statuses(self) -> Generator[ShownStatus | str, None, None]:
        """Yield the status again and again, or the reason why there is none."""
        with self._client.with_or_without_agent():
            yield self._ask()
            # Close the driver as soon as an agent or a repair starts.
            while self._client.is_still_alone:
                yield self._ask()
        # Do not open the driver again if that agent stops, since it may stop for a driver upgrade.
        while True:
            try:
                yield self._ask()
            except InputError as error:
                yield str(error)

    @contextlib.contextmanager
    def _display(self) -> Iterator[Callable[[ShownStatus | str], None]]:
        console = self._console

        def append(shown: ShownStatus | str) -> None:
            if isinstance(shown, str):
                warn(shown)
                return
            self._print(shown, indent=None)
            if not self._as_json:
                console.line()

        if self._as_json or not console.is_terminal or console.is_dumb_terminal:
            yield append
            return
        with Live(console=console, screen=True, auto_refresh=False, redirect_stdout=False) as live:
            yield lambda shown: live.update(Group(*_screenful(console, shown)), refresh=True)

    def _print(self, shown: ShownStatus, indent: int | None) -> None:
        if not self._as_json:
            self._console.print(Text("\n").join(_lines(shown, self._console)), soft_wrap=True)
            return
        listed = shown.process_list or ProcessList()
        processes = None if listed.processes is None else in_order(listed.processes)
        more = {"processes": processes, "process_notes": listed.notes}
        click.echo(to_json(asdict(shown.status) | more, indent))


def _screenful(console: Console, shown: ShownStatus | str) -> list[Text]:
    if isinstance(shown, str):
        return [text(f"No values: {shown}", "bold red")]
    lines, room = list(_lines(shown, console)), console.height
    if len(lines) > room:
        lines[room - 1 :] = [Text(f"{len(lines) - room + 1} more lines do not fit.", "reverse")]
    return lines


def _lines(shown: ShownStatus, console: Console) -> Iterator[Text]:
    status = shown.status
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
    widths = _widths(status)
    if status.gpus:
        name, memory = "ID SLICE".ljust(widths.name), "MEMORY".ljust(_MEMORY_BAR + widths.memory)
        yield text(f"  {name} ACTIVITY       {memory}   OWNER", "dim")
    for gpu in status.gpus:
        yield from _gpu(gpu, console, widths, says_why=not status.problem)
    if shown.process_list:
        yield from _processes(shown.process_list, console)
    yield from _footer(status, console)


def _heading(name: str, figures: str, state: words.Phrase, console: Console, end: str = "") -> Text:
    """Cut a long name so that its `end` stays, and the figures keep their columns."""
    room = max(12, min(console.width, _WIDEST) - len(figures) - _STATE - 2)
    if text(name + end).cell_len > room:
        name = name.replace("NVIDIA ", "", 1)
    left = text(name, "bold")
    left = fit(left, min(left.cell_len, room - len(end))) + text(end, "bold")
    return Text.assemble(fit(left, room), figures, "  ", text(state.text, STYLES[state.severity]))


def _widths(status: NodeStatus) -> _Widths:
    slices = [each for gpu in status.gpus for each in gpu.slices]
    names = (text(_slice_name(each)).cell_len for each in slices)
    sizes = (len(words.memory(each)) for each in (*status.gpus, *slices))
    return _Widths(
        min(max([_NARROWEST_NAME, *names]), _WIDEST_NAME), max([_NARROWEST_MEMORY, *sizes])
    )


def _slice_name(part: SliceStatus) -> str:
    return f"{part.instance_id:>2} {part.profile}"


def _gpu(gpu: GpuStatus, console: Console, widths: _Widths, *, says_why: bool) -> Iterator[Text]:
    state = words.gpu_state(gpu)
    degrees = words.UNKNOWN if gpu.temperature_celsius is None else f"{gpu.temperature_celsius:.0f}"
    unit = "°C" if can_draw() else "C"
    figures = f"{words.power(gpu):>12} {degrees:>3} {unit}" if gpu.up else ""
    name = f"GPU {gpu.index}  {gpu.model or ''}"
    yield _heading(name, figures, state, console, ", MIG" if gpu.mig else "")
    if gpu.problem and says_why:
        yield from hanging(console, "  ! ", text(gpu.problem, STYLES[state.severity]))
    yield from _issues(words.issues(gpu), console, "  ! ")
    if gpu.mig is False or gpu.owners:
        yield from _device("   whole", gpu, console, widths)
    elif gpu.mig and not gpu.slices:
        yield text(f"{_INDENT}no slices to show", "dim")
    for part in gpu.slices:
        yield from _device(_slice_name(part), part, console, widths)
        yield from _issues(words.issues(part), console, f"{_INDENT}! ")


def _issues(issues: list[words.Phrase], console: Console, lead: str) -> Iterator[Text]:
    for issue, severity in issues:
        yield from hanging(console, lead, text(issue, STYLES[severity]))


def _device(name: str, device: DeviceStatus, console: Console, widths: _Widths) -> Iterator[Text]:
    line = Text.assemble(
        Text.assemble("  ", fit(text(name), widths.name), " "),
        bar(device.activity_ratio, _ACTIVITY_BAR, "blue"),
        f"{format_activity(device):>6} ",
        bar(words.memory_ratio(device), _MEMORY_BAR, "magenta"),
        f" {words.memory(device):>{widths.memory}}  ",
    )
    holders = [text(each, "" if device.owners else "dim") for each in words.holders(device)]
    beside = line.cell_len
    # If a name does not fit into its column, the names get lines of their own.
    if all(beside + each.cell_len <= console.width for each in holders):
        yield line + (holders[0] if holders else text(words.UNKNOWN, "dim"))
        yield from (Text.assemble(" " * beside, each) for each in holders[1:])
        return
    line.rstrip()
    yield line
    for each in holders:
        yield from hanging(console, f"{_INDENT}{'└' if can_draw() else '`'} ", each)


def _processes(listed: ProcessList, console: Console) -> Iterator[Text]:
    yield Text()
    if processes := in_order(listed.processes or ()):
        # Whoever reads a pipe wants whole commands.
        table = ProcessTable(processes, console.width if console.is_terminal else _UNCUT)
        yield Text.assemble(table.heading(), style="dim")
        yield from map(table.line, range(len(processes)))
    elif not listed.notes:
        yield text("No process uses a GPU.", "dim")
    for note in listed.notes:
        yield from hanging(console, "", text(f"{note}.", "yellow"))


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
