"""Explains a file call that hung in its thread, or for which no thread could start."""

import errno
from pathlib import Path


def explain_file_fault(path: Path, error: OSError) -> str:
    """Return the cause and the remedy."""
    if isinstance(error, TimeoutError):
        return f"examining {path} hangs; check its file system"
    return (
        f"cannot examine {path}: {error.strerror or error}; check the agent's limits on memory "
        "and processes"
    )


def is_file_fault(error: OSError) -> bool:
    """Whether the error says nothing about the file itself."""
    return isinstance(error, TimeoutError) or error.errno == errno.ENOMEM
