"""A whole scrape."""

import zlib
from collections.abc import Sequence

from gpuwarden.metrics.hardware import HardwareFamilies
from gpuwarden.metrics.own import Build, render_own
from gpuwarden.model.counters import Counter
from gpuwarden.model.page import Body
from gpuwarden.model.snapshot import Snapshot

_GZIP_CONTAINER = 16 + zlib.MAX_WBITS


class Renderer:
    def __init__(
        self,
        counters: Sequence[Counter],
        node_name: str,
        host_labels: Sequence[str],
        build: Build,
        *,
        owner_labels: bool,
    ) -> None:
        host = tuple((label, node_name) for label in host_labels)
        self._hardware = HardwareFamilies(counters, host, owner_labels)
        self._node_name = node_name
        self._build = build

    def render(self, snapshot: Snapshot) -> Body:
        text = self._hardware.render(snapshot.devices)
        text += render_own(snapshot, self._build, self._node_name)
        # A name from the command line can hold bytes that are not UTF-8.
        plain = text.encode(errors="replace")
        return Body(plain, zlib.compress(plain, level=1, wbits=_GZIP_CONTAINER))
