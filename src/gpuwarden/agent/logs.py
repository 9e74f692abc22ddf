"""The log, as text or JSON: one line for each record."""

import contextlib
import json
import logging
import os
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator

import msgspec

from gpuwarden.base.text import one_line

# For bug reports.
RECENT: deque[str] = deque(maxlen=200)
_MAX_WAITING = 1000
_WRITE_TIMEOUT = 0.1
_EXIT_TIMEOUT = 1.0


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        moment = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created))
        moment += f".{int(record.msecs):03d}Z"
        level = record.levelname.lower()
        message = super().format(record).encode(errors="replace").decode()
        line = f"{moment} {level} {one_line(message)}"
        # Values for programs to read, given as `extra={"data": {NAME: VALUE}}`.
        data: dict[str, object] = getattr(record, "data", {})
        if not data:  # users' records do not belong in a bug report
            RECENT.append(line[:1000])
        if self._as_json:
            return msgspec.json.encode(
                {"time": moment, "level": level, "message": message} | data
            ).decode()
        # As ASCII, which needs no escapes other than JSON's own.
        for name, value in data.items():
            line += f" {name}={json.dumps(value, separators=(',', ':'))}"
        return line


class _ThreadedStream:
    """Writes to standard error in a thread, so that a reader who stops reading stops nothing else.

    A line is waited for briefly, so that it normally is in the log before its consequences show.
    """

    def __init__(self) -> None:
        self._lines: queue.Queue[tuple[str, threading.Event]] = queue.Queue(_MAX_WAITING)
        self._last_written = threading.Event()
        self._last_written.set()
        threading.Thread(target=self._keep_writing, daemon=True).start()

    def write(self, text: str) -> None:
        is_stalled, written = not self._last_written.is_set(), threading.Event()
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait((text, written))
            self._last_written = written
            if not is_stalled:
                written.wait(_WRITE_TIMEOUT)

    def drain(self) -> None:
        self._last_written.wait(_EXIT_TIMEOUT)

    def _keep_writing(self) -> None:
        # Not sys.stderr, whose lock a stuck write would hold while Python ends.
        descriptor = sys.stderr.fileno()
        while True:
            text, written = self._lines.get()
            rest = text.encode(errors="replace")
            with contextlib.suppress(OSError):
                while rest:
                    rest = rest[os.write(descriptor, rest) :]
            written.set()


@contextlib.contextmanager
def written_in_a_thread() -> Iterator[None]:
    """Keep the log's writes off the calling threads, once `start_logging` has set it up."""
    (handler,) = logging.getLogger().handlers
    assert isinstance(handler, logging.StreamHandler)
    try:
        stream = _ThreadedStream()
    except RuntimeError:  # no thread can start
        yield
        return
    handler.setStream(stream)
    try:
        yield
    finally:
        stream.drain()


def start_logging(log_format: str, level: str) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter(as_json=log_format == "json"))
    logging.basicConfig(level=level.upper(), handlers=[handler], force=True)
    logging.captureWarnings(True)
    # They log the end of every stream, and every header.
    for library in ("grpclib", "hpack"):
        logging.getLogger(library).setLevel(logging.WARNING)
