"""Pauses the GPU Operator's clients of the driver for a repair."""

from collections.abc import Callable

from gpuwarden.integrations import Context, Parts
from gpuwarden.integrations.kubernetes.connection import Connection
from gpuwarden.integrations.kubernetes.settings import KubernetesSettings
from gpuwarden.integrations.kubernetes.state import KubernetesState


def operator_parts(
    settings: KubernetesSettings,
    state: Callable[[], KubernetesState | None],
    connection: Connection,
    context: Context,
) -> Parts:
    """Build what the agent needs beside the GPU Operator."""
    return Parts()
