"""Pauses between retries."""

import random


class Backoff:
    """A pause that grows with each failure in a row, from `first` to `longest` seconds.

    `jitter` shortens each pause by up to that fraction, so that nodes do not all retry at once.
    """

    def __init__(self, first: float, longest: float, factor: float = 2, jitter: float = 0) -> None:
        self._first = self._pause = min(first, longest)
        self._longest = longest
        self._factor = factor
        self._jitter = jitter

    def next(self) -> float:
        """Return the seconds to wait after this failure."""
        pause, self._pause = self._pause, min(self._pause * self._factor, self._longest)
        return pause * random.uniform(1 - self._jitter, 1)

    def reset(self) -> None:
        """Start again from the first pause, after a success."""
        self._pause = self._first
