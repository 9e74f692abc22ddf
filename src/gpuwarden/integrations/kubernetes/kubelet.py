"""Polls the kubelet, and decides which of its answers to accept."""

import contextlib
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from gpuwarden.base.timeouts import Poller
from gpuwarden.integrations.kubernetes.pod_resources import KubeletError, PodResourcesClient
from gpuwarden.integrations.kubernetes.state import Listing, next_listing
from gpuwarden.model.owners import KUBELET
from gpuwarden.model.snapshot import SourceStatus

PERIOD = 1.0
# A restarted kubelet lists no pod at first, and then learns of them one by one.
EMPTY_GRACE = 15.0
PARTIAL_GRACE = 5.0
# Without an earlier list to compare with, any is doubted while the socket is this new.
FIRST_GRACE = PARTIAL_GRACE
_OFFERS_PERIOD = 10.0


class Kubelet:
    """Keeps the kubelet's latest listing. Calls `changed` when it or the problem changes."""

    def __init__(
        self, path: Path, changed: Callable[[], None], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.listing: Listing | None = None
        # None until the first call has ended; empty while it answers.
        self.problem: str | None = None
        # The ids that it can allocate, by resource. They are fetched only while they are wanted.
        self.offers: dict[str, tuple[str, ...]] = {}
        self.wants_offers = False
        self._offers_due = -math.inf
        self._client = PodResourcesClient(path)
        self._changed = changed
        self._clock = clock
        self._last_success: float | None = None
        self._trusted_socket: tuple[int, int] | None = None
        # Which part of a restart the answers show, and since when.
        self._restart: tuple[object, float] = (None, -math.inf)
        # The moment that `confirm` waited for in vain.
        self._overdue = math.inf
        self._calling_since = math.inf
        self._poller = Poller()

    @property
    def up(self) -> bool:
        return self.problem == ""

    def status(self) -> SourceStatus | None:
        if self.problem is None:
            return None
        return SourceStatus(KUBELET, self.up, self.problem, self._last_success)

    async def run(self) -> NoReturn:
        with contextlib.closing(self._client):
            await self._poller.run(self.refresh)

    def mark_down(self, problem: str) -> None:
        """Mark the last listing as out of date, for as long as `run` is not running."""
        self.problem, self._calling_since = problem, math.inf

    async def confirm(self, moment: float, timeout: float) -> None:
        """Wait for a listing that was asked for after `moment`, unless none can be expected.

        If it comes too late, it counts as a change when it does.
        """
        if not self.problem and self._clock() - self._calling_since < timeout:
            await self._poller.confirm(moment, timeout)
        if self.listing and self.listing.asked < moment:
            self._overdue = moment

    async def refresh(self) -> float:
        """Ask the kubelet once, and return how long to pause."""
        before = (self.problem, self.listing and self.listing.since)
        asked = self._calling_since = self._clock()
        try:
            pods, assignments = await self._client.list()
            listing = next_listing(self.listing, pods, assignments, asked, self._clock())
            if self._is_still_starting(listing):
                raise KubeletError("the kubelet has restarted, and does not list all pods yet")
        except KubeletError as error:
            self.problem = str(error)
        else:
            self.listing, self.problem, self._last_success = listing, "", round(time.time(), 3)
        self._calling_since = math.inf
        awaited = self.listing is not None and self.listing.asked >= self._overdue
        if awaited:
            self._overdue = math.inf
        if awaited or before != (self.problem, self.listing and self.listing.since):
            self._changed()
        if self.up and self.wants_offers and asked >= self._offers_due:
            self._offers_due = asked + _OFFERS_PERIOD
            with contextlib.suppress(KubeletError):  # only pods that were never seen need them
                self.offers = await self._client.offers()
        return PERIOD

    def _is_still_starting(self, new: Listing) -> bool:
        socket, old = self._client.socket_identity, self.listing
        if old is None and 0 <= time.time() - self._client.socket_made_at < FIRST_GRACE:
            return True
        # A new allocation would show that the kubelet admits pods again.
        if old and socket != self._trusted_socket and new.since.keys() <= old.since.keys():
            stage = (socket, bool(new.since))
            if stage != self._restart[0]:
                self._restart = (stage, new.asked)
            lacking = len(new.since) < len(old.since) or (old.pods and not new.pods)
            grace = PARTIAL_GRACE if new.since else EMPTY_GRACE
            if lacking and new.asked - self._restart[1] < grace:
                return True
        self._trusted_socket = socket
        return False
