"""How Slurm is reached."""

from pathlib import Path

from msgspec import Struct

from gpuwarden.model.addresses import Address


class SlurmSettings(Struct, frozen=True, kw_only=True):
    # Otherwise Slurm is there only once its daemon or its cgroups are found.
    is_configured: bool
    host_root: Path
    slurm_conf: Path | None = None
    gres_conf: Path | None = None
    # The folder of scontrol and squeue. None is the PATH.
    programs: Path | None = None
    gres_map: tuple[Address, ...] = ()
    # What the operator calls this node, and what it is called otherwise.
    given_name: str | None = None
    host_names: tuple[str, ...] = ()
    environ: dict[str, str] = {}
