"""The words for a file call that failed in its thread, or never got one."""

import errno
from pathlib import Path


def explain_failed_look(path: Path, error: OSError) -> str:
    """Names the cause and the remedy."""
    if isinstance(error, TimeoutError):
        return f"looking at {path} hangs; check its file system"
    return (
        f"cannot look at {path}: {error.strerror or error}; check the agent's limits on memory "
        "and processes"
    )


def is_failed_look(error: OSError) -> bool:
    """Whether the error says nothing about the file itself."""
    return isinstance(error, TimeoutError) or error.errno == errno.ENOMEM
