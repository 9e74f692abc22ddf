"""A whole scrape."""

from gpuwarden.metrics.exposition import trim_cache
from gpuwarden.metrics.hardware import HardwareFamilies
from gpuwarden.metrics.own import Build
from gpuwarden.metrics.own_text import render_own
from gpuwarden.model.page import Body
from gpuwarden.model.snapshot import Snapshot


class Renderer:
    def __init__(self, hardware: HardwareFamilies, build: Build) -> None:
        self._hardware = hardware
        self._build = build
        self._bare: tuple[str, Body] | None = None

    def render(self, snapshot: Snapshot) -> Body:
        trim_cache()
        return _body([self._hardware.render(snapshot), *render_own(snapshot, self._build)])

    def bare(self, node_name: str) -> Body:
        """The page without any device or source."""
        if self._bare is None or self._bare[0] != node_name:
            self._bare = (node_name, _body(render_own(Snapshot(node_name), self._build)))
        return self._bare[1]


def _body(pieces: list[str]) -> Body:
    # A name from the command line can hold bytes that are not UTF-8.
    return Body("".join(pieces).encode(errors="replace"))
