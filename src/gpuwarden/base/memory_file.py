"""A file that never reaches a disk."""

import ctypes
import os
from typing import IO

_MFD_CLOEXEC = 1


def memory_file() -> IO[bytes]:
    """Open a new, nameless file in memory. Raises OSError."""
    # Through libc, since a Python built against old headers, as conda's is, lacks os.memfd_create.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"gpuwarden", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return os.fdopen(descriptor, "w+b")
