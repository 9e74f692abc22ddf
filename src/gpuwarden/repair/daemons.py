"""Finds the driver's daemons that a reset has to talk to, and cannot."""

from collections.abc import Collection, Sequence
from pathlib import Path

from gpuwarden.base import sockets
from gpuwarden.host.driver_users import NamedProcess
from gpuwarden.repair.clients import FABRIC_MANAGER, is_named

_PERSISTENCED = "nvidia-persistenced"


def unreachable_daemons(
    processes: Sequence[NamedProcess],
    minors: Collection[int | None],
    host_root: Path,
    simulation: Path | None,
    *,
    needs_fabric_manager: bool,
) -> list[str]:
    """Returns a blocker for each daemon whose socket is missing or stale here. This can block.

    A daemon counts only if its socket shows in its own root, so a release that has none blocks
    nothing. `minors` are those of the GPUs to reset.
    """
    root, blockers = simulation or Path("/"), []
    for each in processes:
        if is_named(each, _PERSISTENCED) and not each.minors.isdisjoint(minors):
            name, folder = _PERSISTENCED, _PERSISTENCED
        elif is_named(each, FABRIC_MANAGER) and needs_fabric_manager:
            name, folder = FABRIC_MANAGER, "nvidia-fabricmanager"
        else:
            continue
        # Not var/run, which as an absolute link would lead back into our own root.
        its_root = host_root / f"proc/{each.pid}/root" / root.relative_to("/")
        listening = sockets.identity(its_root / f"run/{folder}/socket")
        if listening and listening != sockets.identity(root / f"var/run/{folder}/socket"):
            blockers.append(
                f"the reset needs {name} (PID {each.pid}), whose socket is not at "
                f"/var/run/{folder}/socket here; mount that folder, or replace the pod if the "
                "daemon has restarted"
            )
    return blockers
