"""Runs a command on a pseudo-terminal, and shows what a terminal emulator makes of its output."""

import contextlib
import fcntl
import os
import pty
import re
import signal
import struct
import subprocess
import termios

import pyte

from rigs.agent import COMMAND, TIMEOUT, environment, wait_for

_DEFAULTS = {"TERM": "xterm", "NO_COLOR": "", "COLUMNS": "", "LINES": ""}


class Terminal:
    """`written` has every byte that the command has sent."""

    def __init__(self, *args, size=(80, 24), command=(COMMAND,), **variables):
        self._ours, self._theirs = pty.openpty()
        os.set_blocking(self._ours, False)
        self.screen = pyte.Screen(*size)
        self.screen.write_process_input = self.press
        self._stream = pyte.ByteStream(self.screen)
        self.written = bytearray()
        self._set_size(*size)
        self._modes = termios.tcgetattr(self._theirs)
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), self._theirs)
        self.process = subprocess.Popen(
            [*command, *map(str, args)], env=environment(**_DEFAULTS | variables), **streams
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self.hang_up()
        os.close(self._theirs)

    @property
    def text(self):
        with contextlib.suppress(OSError):
            while self._ours and (chunk := os.read(self._ours, 65536)):
                self.written += chunk
                self._stream.feed(chunk)
        return "\n".join(line.rstrip() for line in self.screen.display)

    def until(self, *patterns, without=None):
        """Return the first screen that matches all patterns, and does not match `without`."""

        def look():
            text = self.text
            is_unwanted = without and re.search(without, text, re.M)
            return not is_unwanted and all(re.search(e, text, re.M) for e in patterns) and text

        return wait_for(look, lambda: f"{patterns} without {without}\n{self.text}", 0.1)

    def press(self, keys):
        os.write(self._ours, keys.encode() if isinstance(keys, str) else keys)

    def resize(self, columns, rows):
        self.screen.resize(rows, columns)
        self._set_size(columns, rows)
        self.process.send_signal(signal.SIGWINCH)

    def hang_up(self):
        """Close the terminal's end, as a lost connection does."""
        if self._ours:
            os.close(self._ours)
        self._ours = None

    def exit_status(self):
        wait_for(lambda: self.text is not None and self.process.poll() is not None)
        return self.process.wait(TIMEOUT)

    def is_restored(self):
        """Whether the shell would get back its screen, its cursor and its way of reading keys."""
        is_cursor_hidden = self.text is None or self.screen.cursor.hidden
        has_left = self.written.rfind(b"\x1b[?1049l") > self.written.rfind(b"\x1b[?1049h")
        return has_left and not is_cursor_hidden and termios.tcgetattr(self._theirs) == self._modes

    def _set_size(self, columns, rows):
        fcntl.ioctl(self._theirs, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))
