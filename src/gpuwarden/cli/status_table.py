"""The table of `gpuwarden status`."""

import time
from collections.abc import Iterator

from rich.console import Console
from rich.text import Text

from gpuwarden.cli.terminal import STYLES, can_draw, hanging, text
from gpuwarden.model import status_words as words
from gpuwarden.model.status import DeviceStatus, GpuStatus, NodeStatus

_NAME, _ACTIVITY_BAR, _MEMORY_BAR, _MEMORY = 14, 8, 5, 13
_HEADINGS = "  ID SLICE       ACTIVITY       MEMORY               OWNER"
_INDENT = " " * 5
_WIDEST = 80


def lines_of(status: NodeStatus, console: Console) -> Iterator[Text]:
    """Yield the table's lines, fitted to the console's width."""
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
    if status.gpus:
        yield text(_HEADINGS, "dim")
    for gpu in status.gpus:
        yield from _gpu(gpu, console, says_why=not status.problem)
    yield from _footer(status, console)


def _gpu(gpu: GpuStatus, console: Console, *, says_why: bool) -> Iterator[Text]:
    verdict, mood = words.verdict(gpu)
    degrees = words.UNKNOWN if gpu.temperature_celsius is None else f"{gpu.temperature_celsius:.0f}"
    unit = "°C" if can_draw() else "C"
    figures = f"{words.power(gpu):>12} {degrees:>3} {unit}" if gpu.up else ""
    right = Text.assemble(figures, "  ", text(f"{verdict:<17}", STYLES[mood]))
    left = text(f"GPU {gpu.index}  {gpu.model or ''}{', MIG' if gpu.mig else ''}", "bold")
    room = max(6, min(console.width, _WIDEST) - len(right))
    left.truncate(room, overflow="ellipsis" if can_draw() else "crop", pad=True)
    (line := Text.assemble(left, right)).rstrip()
    yield line
    if gpu.problem and says_why:
        yield from hanging(console, "  ! ", text(gpu.problem, STYLES[mood]))
    yield from _issues(gpu, console, "  ! ")
    if gpu.mig is False or gpu.owners:
        yield from _device("   whole", gpu, console)
    elif gpu.mig and not gpu.slices:
        yield text(f"{_INDENT}no slices to show", "dim")
    for part in gpu.slices:
        yield from _device(f"{part.instance_id:>2} {part.profile}", part, console)
        yield from _issues(part, console, f"{_INDENT}! ")


def _issues(device: DeviceStatus, console: Console, lead: str) -> Iterator[Text]:
    for issue, mood in words.issues(device):
        yield from hanging(console, lead, text(issue, STYLES[mood]))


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
        state, mood = words.source_verdict(source)
        sources.append(text(source.name + ("" if source.up else f" {state}"), STYLES[mood]))
    yield Text()
    if sources:
        yield from hanging(console, "Sources: ", Text(", ").join(sources))
    if status.unresolved_claims:
        yield text(f"{words.claims_note(status)}.", "yellow")
    if any(gpu.activity_source == "utilization" for gpu in status.gpus):
        yield text("~ marks utilisation, which is shown for GPUs without profiling.", "dim")
    yield text("If something is missing, run 'gpuwarden doctor' to find out why.", "dim")
