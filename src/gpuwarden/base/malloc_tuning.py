"""Keeps the memory that malloc holds independent of the number of threads."""

import contextlib
import ctypes

_M_ARENA_MAX = -8


def use_one_arena() -> None:
    """Have all threads share one heap. Call it before the first thread starts.

    glibc would give each its own, of up to 1 MiB here, although the GIL lets only one run.
    """
    with contextlib.suppress(AttributeError):  # musl has no such arenas
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
