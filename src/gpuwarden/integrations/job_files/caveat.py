"""Warns that nothing keeps jobs off the GPUs of a repair where only job files name them."""

from collections.abc import Collection


def unfenced_warning(fence_names: Collection[str]) -> str | None:
    """Return the warning, unless the node is drained, in which case Slurm writes the files."""
    if "drain" in fence_names:
        return None
    return "Nothing keeps new jobs off it meanwhile: take the node offline in your scheduler."
