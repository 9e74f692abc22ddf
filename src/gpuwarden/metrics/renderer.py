"""A whole scrape."""

import zlib
from collections.abc import Mapping, Sequence

from gpuwarden.metrics.hardware import HardwareFamilies
from gpuwarden.metrics.own import Build, render_own
from gpuwarden.model.counters import Counter
from gpuwarden.model.page import Body
from gpuwarden.model.snapshot import Snapshot
from gpuwarden.model.xids import XidRule

_GZIP_CONTAINER = 16 + zlib.MAX_WBITS


class Renderer:
    def __init__(
        self,
        counters: Sequence[Counter],
        host_labels: Sequence[str],
        build: Build,
        *,
        owner_labels: bool,
        xid_rules: Mapping[int, XidRule],
    ) -> None:
        self._hardware = HardwareFamilies(counters, host_labels, owner_labels, xid_rules)
        self._build = build

    def render(self, snapshot: Snapshot) -> Body:
        text = self._hardware.render(snapshot)
        text += render_own(snapshot, self._build)
        # A name from the command line can hold bytes that are not UTF-8.
        plain = text.encode(errors="replace")
        return Body(plain, zlib.compress(plain, level=1, wbits=_GZIP_CONTAINER))
