"""The settings for Slurm."""

from pathlib import Path

from msgspec import Struct

from gpuwarden.model.addresses import Address


class SlurmSettings(Struct, frozen=True, kw_only=True):
    """Where Slurm's files and programs are, and what this node may be called."""

    # If false, Slurm is used only once slurmd or its cgroups are found.
    is_configured: bool
    host_root: Path
    slurm_conf: Path | None = None
    gres_conf: Path | None = None
    # The folder of scontrol and squeue. None is the PATH.
    programs: Path | None = None
    gres_map: tuple[Address, ...] = ()
    # The value of --node-name.
    given_name: str | None = None
    host_names: tuple[str, ...] = ()
    environ: dict[str, str] = {}
