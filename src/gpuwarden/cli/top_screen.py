"""The pages of `gpuwarden top`: what the user has chosen, and the lines that follow from it."""

import time
from collections.abc import Sequence
from enum import Enum

from rich.console import Console
from rich.text import Text

from gpuwarden.cli import status_processes as listing
from gpuwarden.cli import top_devices, top_issues
from gpuwarden.cli.arguments import can_draw
from gpuwarden.cli.status_processes import COLUMNS, ProcessTable
from gpuwarden.cli.terminal import STYLES, fit, hanging, text
from gpuwarden.cli.top_devices import DeviceRow, DeviceTable
from gpuwarden.cli.top_feed import ScreenData
from gpuwarden.model import status_words as words
from gpuwarden.model.processes import ProcessList, ProcessStatus
from gpuwarden.model.status import Explanation, GpuStatus, NodeStatus

_HEADING = "bold underline"
_CHOSEN = "reverse"
# A title and three charts.
_HISTORY_HEIGHT = 4
# The overview has room for at least a heading and this many processes before it shows slices.
_FEWEST_PROCESSES = 3
_DETAILS_HEIGHT = 4
_FIRST_ORDER = next(each for each in COLUMNS if each.heading == "MEMORY")


class ScreenPage(Enum):
    OVERVIEW = "overview"
    DEVICES = "GPUs"
    PROCESSES = "processes"
    ISSUES = "issues"


class _Cursor:
    """A choice in a list, which stays on its item while the list changes."""

    def __init__(self) -> None:
        self.index = self._top = 0
        # None until the user has chosen.
        self._chosen: tuple[object, ...] | None = None
        # They count in the list that is shown next, since keys can come faster than screens.
        self._moves: list[int] = []

    def move(self, steps: int) -> None:
        self._moves.append(steps)

    def show(self, keys: Sequence[tuple[object, ...]], room: int) -> range:
        """Take the present list, and return the part of it that is in sight."""
        if self._chosen:
            # A slice that is not listed gives way to its GPU, whose key ends in None.
            wanted = (self._chosen, (*self._chosen[:-1], None))
            self.index = next((keys.index(each) for each in wanted if each in keys), self.index)
        for steps in (0, *self._moves):
            self.index = max(0, min(self.index + steps, len(keys) - 1))
        if keys and (self._moves or self._chosen):
            self._chosen = keys[self.index]
        self._moves, room = [], max(1, room)
        self._top = max(0, self.index - room + 1, min(self._top, self.index, len(keys) - room))
        return range(self._top, min(len(keys), self._top + room))


class Screen:
    """Keeps the user's choices, and lays out the chosen page."""

    def __init__(self) -> None:
        self.page = ScreenPage.OVERVIEW
        self._filter = ""
        self._order, self._is_reversed = _FIRST_ORDER, False
        self._device, self._process = _Cursor(), _Cursor()
        self._first_issue_line = 0
        self._console = Console()

    def next_page(self, steps: int) -> None:
        pages = list(ScreenPage)
        self.page = pages[(pages.index(self.page) + steps) % len(pages)]

    def move(self, steps: int) -> None:
        if self.page is ScreenPage.ISSUES:
            self._first_issue_line = max(0, self._first_issue_line + steps)
        else:
            (self._process if self.page is ScreenPage.PROCESSES else self._device).move(steps)

    def sort_by_next(self) -> None:
        self._order = COLUMNS[(COLUMNS.index(self._order) + 1) % len(COLUMNS)]
        self._is_reversed = False
        self._show_first_processes()

    def reverse(self) -> None:
        self._is_reversed = not self._is_reversed
        self._show_first_processes()

    def filter_by(self, wanted: str) -> None:
        self._filter = wanted.strip()
        self._show_first_processes()

    def lines(self, reading: ScreenData | str, width: int, height: int) -> list[Text]:
        """Return what stands above the line of keys."""
        self._console.size = (width, height)
        if isinstance(reading, str):
            why = Explanation.of(reading, "")
            advice = words.Advice(f"No values: {why.cause}", why.remedy, words.Severity.BAD)
            header = text(f"gpuwarden top  {time.strftime('%H:%M:%S')}", "bold")
            return [header, *top_issues.advice_lines(self._console, advice)]
        status, room = reading.status, max(0, height - 1)
        match self.page:
            case ScreenPage.OVERVIEW:
                body = self._overview(reading, room)
            case ScreenPage.DEVICES:
                body = self._all_devices(status, room)
            case ScreenPage.PROCESSES:
                body = self._processes(reading.process_list, room, has_cursor=True)
            case ScreenPage.ISSUES:
                body = self._all_issues(status, room)
        return [fit(each, width) for each in (self._header(status), *body[:room])]

    def keys(self) -> Text:
        pages = [
            text(f"{number} {page.value}", _CHOSEN if page is self.page else "")
            for number, page in enumerate(ScreenPage, 1)
        ]
        return Text("  ").join([text("q quit"), *pages, text("s sort  r reverse  / filter")])

    def _show_first_processes(self) -> None:
        self._process = _Cursor()
        if self.page is not ScreenPage.OVERVIEW:
            self.page = ScreenPage.PROCESSES

    def _header(self, status: NodeStatus) -> Text:
        state, severity = top_issues.summary(status)
        facts = (
            status.simulated and "simulated",
            not status.from_agent and "no agent",
            words.age(status),
            time.strftime("%H:%M:%S", time.localtime(status.time)),
        )
        right = text(" " + ", ".join(each for each in facts if each), "dim")
        name = text(status.node_name, "bold")
        left = Text.assemble(
            fit(name, min(name.cell_len, self._console.width // 4)),
            "  ",
            text(state, STYLES[severity]),
        )
        driver = text(f"  driver {status.driver_version}" if status.driver_version else "", "dim")
        room = max(0, self._console.width - right.cell_len)
        return fit(left + driver if left.cell_len + driver.cell_len <= room else left, room) + right

    def _overview(self, reading: ScreenData, room: int) -> list[Text]:
        """Give each GPU a line first, then the issues and the history theirs, and then slices."""
        status, listed = reading
        rows = top_devices.device_rows(status, with_slices=False)
        fewest = 1 + max(1, min(len(listed.processes or ()), _FEWEST_PROCESSES))
        history = _HISTORY_HEIGHT if rows and room > 2 * _HISTORY_HEIGHT + fewest else 0
        spare = room - 1 - len(rows) - history - fewest
        issues = self._first_issues(status, min(room // 4, max(_DETAILS_HEIGHT, spare)))
        with_slices = top_devices.device_rows(status, with_slices=True)
        if len(with_slices) - len(rows) <= spare - len(issues):
            rows = with_slices
        lines = self._devices(rows, room - history - fewest - len(issues))
        lines += self._history(rows[self._device.index]) if history else []
        left = room - len(lines) - len(issues)
        processes = self._processes(listed, left, has_cursor=False)[:left]
        return [*lines, *processes, *[Text()] * (left - len(processes)), *issues]

    def _all_devices(self, status: NodeStatus, room: int) -> list[Text]:
        rows = top_devices.device_rows(status, with_slices=True)
        if not rows:
            return self._first_issues(status, room)
        below = _HISTORY_HEIGHT + _DETAILS_HEIGHT if room > 4 * _HISTORY_HEIGHT else 0
        lines = self._devices(rows, room - below)
        chosen = rows[self._device.index]
        return lines + self._history(chosen) + self._device_details(chosen)

    def _devices(self, rows: Sequence[DeviceRow], room: int) -> list[Text]:
        if not rows:
            return []
        table = DeviceTable(rows, self._console.width)
        is_cut = len(rows) >= room > 2
        in_sight = self._device.show([each.key for each in rows], room - 1 - is_cut)
        lines = [table.line(n, _CHOSEN if n == self._device.index else "") for n in in_sight]
        if is_cut:
            lines.append(text(f"{_position(in_sight, len(rows))}; Up and Down show more", "dim"))
        return [self._heading(table.heading(), ""), *lines]

    def _history(self, device: DeviceRow) -> list[Text]:
        width, gpu = self._console.width, device.gpu
        is_sum = isinstance(gpu, GpuStatus) and gpu.slices and not device.part
        title = text(device.title + (", its slices together" if is_sum else ""))
        # The table has little room for them.
        if isinstance(gpu, GpuStatus) and (device.part or gpu).owners:
            title += text(f": {', '.join(words.holders(device.part or gpu))}")
        charts = list(top_devices.history_lines(device, width))
        charts += [Text()] * (_HISTORY_HEIGHT - 1 - len(charts))
        return [self._heading(title, top_devices.history_span(device, width)), *charts]

    def _device_details(self, device: DeviceRow) -> list[Text]:
        gpu, part = device
        names = part.uuids if part else (gpu.model, gpu.pci_bus_id, gpu.uuid)
        lines = hanging(self._console, "", text(", ".join(filter(None, names)), "dim"))
        if isinstance(gpu, GpuStatus) and (holders := words.holders(part or gpu)):
            lines += hanging(self._console, "Owner: ", text(", ".join(holders)))
        return lines

    def _processes(self, listed: ProcessList, room: int, *, has_cursor: bool) -> list[Text]:
        wanted = [each for each in listed.processes or () if listing.matches(each, self._filter)]
        found = listing.in_order(wanted, self._order, reverse=self._is_reversed)
        table = ProcessTable(found, self._console.width, self._process_headings())
        notes = [text(f"{each}.", "yellow") for each in listed.notes]
        if has_cursor or not found:
            notes = [line for each in notes for line in hanging(self._console, "", each)]
        if not found and listed.processes is not None:
            empty = "No process matches; Esc ends the filter." if self._filter else "No processes."
            notes += [text(empty, "dim")] if self._filter or not notes else []
        details = _DETAILS_HEIGHT if has_cursor and found and room > 3 * _DETAILS_HEIGHT else 0
        cursor = self._process if has_cursor else _Cursor()
        keys = [(each.gpu, each.instance_id, each.pid) for each in found]
        in_sight = cursor.show(keys, room - 1 - len(notes) - details)
        lines = [self._marked(table.line(n), has_cursor and n == cursor.index) for n in in_sight]
        position = (
            f"/{self._filter[:16]}" if self._filter else "",
            _position(in_sight, len(found)),
        )
        lines = [self._heading(table.heading(), " ".join(filter(None, position))), *lines, *notes]
        return lines + (self._process_details(found[cursor.index]) if details else [])

    def _process_headings(self) -> list[str]:
        up, down = "▲▼" if can_draw() else "^v"
        mark = down if self._order.descends != self._is_reversed else up
        return [each.heading + (mark if each is self._order else "") for each in COLUMNS]

    def _process_details(self, process: ProcessStatus) -> list[Text]:
        container = process.container and f"container {process.container}"
        facts = (f"PID {process.pid}", listing.user_of(process), process.owner, container)
        command = process.command or "Its command line cannot be read from here."
        title = self._heading(text(", ".join(filter(None, facts))), "")
        return [title, *hanging(self._console, "", text(command))]

    def _first_issues(self, status: NodeStatus, room: int) -> list[Text]:
        advice = top_issues.all_advice(status, only_serious=True)
        if not advice or room < 1:
            return []
        lines: list[Text] = []
        note = ""
        for each in advice:
            more = top_issues.advice_lines(self._console, each)
            if len(lines) + len(more) >= room:
                # Only the first is worth showing without its remedy.
                lines, note = lines or more[: room - 1], "press 4 for more"
                break
            lines += more
        return [self._heading(text("ISSUES"), note), *lines]

    def _all_issues(self, status: NodeStatus, room: int) -> list[Text]:
        advice = top_issues.all_advice(status, only_serious=False)
        lines = [line for each in advice for line in top_issues.advice_lines(self._console, each)]
        first = self._first_issue_line = max(0, min(self._first_issue_line, len(lines) - room + 1))
        in_sight = range(first, min(len(lines), first + room - 1))
        heading = self._heading(text("ISSUES"), _position(in_sight, len(lines)))
        return [heading, *([lines[n] for n in in_sight] or [text("No issues.", "dim")])]

    def _heading(self, title: Text, note: str) -> Text:
        right = text(f" {note}" if note else "")
        left = fit(title, max(0, self._console.width - right.cell_len))
        return Text.assemble(left, right, style=_HEADING)

    def _marked(self, line: Text, is_chosen: bool) -> Text:
        # Without its colours, which would become a patchy background.
        return Text(fit(line, self._console.width).plain, _CHOSEN) if is_chosen else line


def _position(in_sight: range, count: int) -> str:
    return f"{in_sight.start + 1}-{in_sight.stop} of {count}" if len(in_sight) < count else ""
