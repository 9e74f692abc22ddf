"""A simulated GPU node. It shares no code with the product, so that it can prove it wrong."""

from pathlib import Path

MACHINE_FILE = "machine.json"
REPLAY_FILE = "replay.json"
# Its presence shows that DCGM is installed.
DCGM_LIBRARY_FILE = "libdcgm.so.4"


class SimError(Exception):
    """A request that the machine refuses. The message names the cause and the remedy."""


def holds_replay(folder: Path) -> bool:
    """Whether the folder has a recording in place of a machine."""
    return (folder / REPLAY_FILE).exists() and not (folder / MACHINE_FILE).exists()
