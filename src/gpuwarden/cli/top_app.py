"""Connects the screen of `gpuwarden top` to the terminal and its keys.

prompt_toolkit sends only the cells that have changed, and needs no more than a VT100.
"""

import asyncio
import contextlib
import io
import logging
import os
import signal
import sys
import termios
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from prompt_toolkit import ANSI, Application
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.filters import Condition
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.layout import ConditionalContainer, HSplit, Layout, Window
from prompt_toolkit.layout.controls import BufferControl, FormattedTextControl
from prompt_toolkit.layout.processors import BeforeInput
from prompt_toolkit.output import ColorDepth
from rich.console import Console
from rich.text import Text

from gpuwarden.cli.client import AgentClient
from gpuwarden.cli.top_feed import Feed
from gpuwarden.cli.top_screen import Screen, ScreenPage

_FAR = 2**31
_PAGE_STEP = 10


def run(client: AgentClient, *, is_ascii: bool) -> None:
    """Show the screen until the user quits, a signal arrives or the terminal goes away."""
    if (is_ascii or not _is_locale_utf8()) and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="ascii")
    top = _Top(client)
    with _without_logs(), top.feed.running():
        try:
            top.app.run(pre_run=top.end_on_signals, set_exception_handler=False)
        except (EOFError, OSError, termios.error):
            if os.isatty(1):
                raise
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python flushes again at exit


def _is_locale_utf8() -> bool:
    """Tell whether the user's locale is UTF-8. Under C, Python itself sets LC_CTYPE to C.UTF-8."""
    given = {name: os.environ.get(name, "") for name in ("LC_ALL", "LC_CTYPE", "LANG")}
    if sys.flags.utf8_mode and given["LC_CTYPE"] == "C.UTF-8":
        del given["LC_CTYPE"]
    return "utf" in next(filter(None, given.values()), "").lower()


@contextlib.contextmanager
def _without_logs() -> Iterator[None]:
    """Keep a one-shot agent and its workers from writing over the screen."""
    logging.disable()
    earlier, nowhere = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 2)
    try:
        yield
    finally:
        os.dup2(earlier, 2)
        os.close(earlier)
        os.close(nowhere)


class _Top:
    def __init__(self, client: AgentClient) -> None:
        self._screen = Screen()
        self._console = Console(force_terminal=True, color_system="standard", no_color=False)
        self._filter = Buffer(
            multiline=False, on_text_changed=lambda each: self._screen.filter_by(each.text)
        )
        self._body = Window(
            FormattedTextControl(self._draw_body, focusable=True, show_cursor=False)
        )
        keys = Window(FormattedTextControl(lambda: self._ansi([self._screen.keys()])), height=1)
        prompt = Window(BufferControl(self._filter, [BeforeInput("Filter: ")]), height=1)
        self._is_typing = Condition(lambda: self.app.layout.has_focus(self._filter))
        last_line = ConditionalContainer(prompt, self._is_typing, alternative_content=keys)
        is_plain = bool(os.environ.get("NO_COLOR")) or os.environ.get("TERM", "").startswith("vt")
        self.app: Application[None] = Application(
            Layout(HSplit([self._body, last_line]), self._body),
            key_bindings=self._bindings(),
            full_screen=True,
            color_depth=ColorDepth.MONOCHROME if is_plain else ColorDepth.ANSI_COLORS_ONLY,
            # For the clock, and to withdraw values when no news comes.
            refresh_interval=1.0,
            min_redraw_interval=0.05,
        )
        self.feed = Feed(client, self.app.invalidate)

    def end_on_signals(self) -> None:
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
            asyncio.get_running_loop().add_signal_handler(number, self._quit)

    def _quit(self) -> None:
        if self.app.is_running and not self.app.is_done:
            self.app.exit()

    def _draw_body(self) -> ANSI:
        size = self.app.output.get_size()
        return self._ansi(self._screen.lines(self.feed.current(), size.columns, size.rows - 1))

    def _ansi(self, lines: Sequence[Text]) -> ANSI:
        with self._console.capture() as captured:
            self._console.print(Text("\n").join(lines), soft_wrap=True, end="")
        return ANSI(captured.get())

    def _end_filter(self) -> None:
        self._filter.text = ""
        self.app.layout.focus(self._body)

    def _bindings(self) -> KeyBindings:
        screen, bindings = self._screen, KeyBindings()

        def bind(action: Callable[[], object], *keys: str, while_typing: bool = False) -> None:
            for key in keys:
                is_active = True if while_typing else ~self._is_typing
                bindings.add(key, filter=is_active, eager=True)(lambda _: action())

        bind(self._quit, "q", "Q")
        bind(self._quit, "c-c", "<sigint>", while_typing=True)
        for number, page in enumerate(ScreenPage, 1):
            bind(partial(setattr, screen, "page", page), str(number))
        bind(partial(screen.next_page, 1), "tab", "right")
        bind(partial(screen.next_page, -1), "s-tab", "left")
        steps = {"up": -1, "k": -1, "down": 1, "j": 1, "home": -_FAR, "end": _FAR}
        for key, step in (steps | {"pageup": -_PAGE_STEP, "pagedown": _PAGE_STEP}).items():
            bind(partial(screen.move, step), key)
        bind(screen.sort_by_next, "s")
        bind(screen.reverse, "r")
        bind(lambda: self.app.layout.focus(self._filter), "/")
        bind(lambda: self.app.layout.focus(self._body), "enter", while_typing=True)
        bind(self._end_filter, "escape", while_typing=True)
        bind(lambda: self.app.renderer.clear(), "c-l", while_typing=True)
        return bindings
