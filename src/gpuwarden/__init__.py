"""An agent that tells Prometheus what every NVIDIA GPU and MIG slice is doing."""

import os

__version__ = "0.1.0"


def installed_at() -> int:
    """Return the time stamp of this file, which every installer writes anew. Raises OSError."""
    return os.stat(__file__).st_mtime_ns  # noqa: PTH116 (not every process loads pathlib)


# Taken before any other module is loaded.
INSTALLED_AT = installed_at()
