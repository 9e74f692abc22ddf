"""The XIDs that the simulated engine takes from the file `kmsg` in the machine's folder."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

_LINE = re.compile(r"^\d+,\d+,(\d+),.*;NVRM: Xid \(PCI:(\S+)\): (\d+),", re.MULTILINE)


class LoggedXid(NamedTuple):
    seconds_after_boot: float
    bus: str
    code: int
    stops_driver_calls: bool


def logged_xids(
    folder: Path, release: tuple[int, ...], environ: Mapping[str, str]
) -> Iterator[LoggedXid]:
    """All since boot, as the real engine reads the log from its start."""
    path = folder / "kmsg"
    heeded = {79, 119, 120} - _struck_out(environ, "__DCGM_XID_KMSG__")
    fatal = {119} - _struck_out(environ, "__DCGM_FATAL_XIDS__") if release >= (4, 1) else {119, 120}
    for stamp, bus, code in _LINE.findall(path.read_text() if path.exists() else ""):
        if int(code) in heeded:
            yield LoggedXid(int(stamp) / 1e6, bus, int(code), int(code) in fatal)


def _struck_out(environ: Mapping[str, str], name: str) -> set[int]:
    return {int(code) for code in re.findall(r"-(\d+)", environ.get(name, ""))}
