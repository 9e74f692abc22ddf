"""Bounds the number of owners on a device, and the number of new ones over time."""

from collections.abc import Collection, Iterable

from gpuwarden.model.owners import OVERFLOW, Labels

MAX_ON_DEVICE = 16
# Of different owners within the window. Containers cannot take the places that are left for users.
MAX_OWNERS, MAX_WITH_CONTAINERS, WINDOW = 256, 192, 3600.0


class OwnerLimits:
    """Decides under which labels each owner is shown."""

    def __init__(self) -> None:
        self._last_shown: dict[Labels, float] = {}

    def forget_old(self, now: float) -> None:
        self._last_shown = {e: at for e, at in self._last_shown.items() if now - at < WINDOW}

    def place(
        self, wanted: Iterable[Labels], shown: Collection[Labels], now: float
    ) -> dict[Labels, Labels]:
        """Give the labels for each of a device's owners. Those `shown` there keep their places."""
        placed: dict[Labels, Labels] = {}
        taken: set[Labels] = set()
        for labels in sorted(wanted, key=lambda each: each not in shown):
            placed[labels] = OVERFLOW
            user = tuple(each for each in labels if each[0] == "user")
            for choice in (labels, user + OVERFLOW):
                if choice in taken or (len(taken) < MAX_ON_DEVICE and self._has_room(choice)):
                    taken.add(choice)
                    placed[labels], self._last_shown[choice] = choice, now
                    break
        return placed

    def _has_room(self, labels: Labels) -> bool:
        most = MAX_WITH_CONTAINERS if "container" in dict(labels) else MAX_OWNERS
        return labels in self._last_shown or len(self._last_shown) < most
