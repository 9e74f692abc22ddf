"""A whole scrape."""

import zlib

from gpuwarden.metrics.hardware import HardwareFamilies
from gpuwarden.metrics.own import Build, render_own
from gpuwarden.model.page import Body
from gpuwarden.model.snapshot import Snapshot

_GZIP_CONTAINER = 16 + zlib.MAX_WBITS


class Renderer:
    def __init__(self, hardware: HardwareFamilies, build: Build) -> None:
        self._hardware = hardware
        self._build = build

    def render(self, snapshot: Snapshot) -> Body:
        text = self._hardware.render(snapshot)
        text += render_own(snapshot, self._build)
        # A name from the command line can hold bytes that are not UTF-8.
        plain = text.encode(errors="replace")
        return Body(plain, zlib.compress(plain, level=1, wbits=_GZIP_CONTAINER))
