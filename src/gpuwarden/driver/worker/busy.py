"""How long one device has worked between two readings."""

from gpuwarden.driver.worker.windows import Window, Windows


class BusyTime:
    """From the profiling window, else from the utilisation seen at each reading and check."""

    def __init__(self, looks: Windows) -> None:
        self._looks = looks
        self._last_look: float | None = None
        self._estimate = 0.0

    def note_utilisation(self, percent: object, now: float) -> bool:
        """False when `percent` is no reading."""
        before, self._last_look = self._last_look, now
        if not isinstance(percent, int):
            return False
        # One instant says nothing about a gap before it.
        if before is not None and now - before <= self._looks.longest:
            self._estimate += percent / 100 * (now - before)
        return True

    def settle(
        self, activity: object, window: Window | None, percent: object, now: float
    ) -> float | None:
        """The seconds since the last call. None is unmeasured."""
        estimated = self.note_utilisation(percent, now)
        estimate, self._estimate = self._estimate, 0.0
        if window and isinstance(activity, int | float):
            return activity * (window.end - window.start)
        return estimate if estimated else None
