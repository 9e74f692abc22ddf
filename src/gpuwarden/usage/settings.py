"""The settings of usage records."""

from msgspec import Struct


class UsageSettings(Struct, frozen=True, kw_only=True):
    """The usage options by their keys."""

    usage: bool
    usage_max_age: float
    usage_max_mib: int
    owner_totals: bool
    # Whether an option names the counting, which is otherwise only on by default.
    is_asked_for: bool = False
