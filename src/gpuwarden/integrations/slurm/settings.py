"""The options for Slurm, and the settings that are made from them."""

from pathlib import Path

from msgspec import Struct

from gpuwarden.base.errors import InputError
from gpuwarden.base.options import Option, existing_folder, one_of, path
from gpuwarden.base.text import brief, quoted
from gpuwarden.integrations.slurm.gres_detail import MAX_DEVICES
from gpuwarden.model.addresses import Address, parse_device_file, parse_device_name


class SlurmSettings(Struct, frozen=True, kw_only=True):
    """Where Slurm's files and programs are, and what this node may be called."""

    # If false, Slurm is used only once slurmd or its cgroups are found.
    is_configured: bool
    host_root: Path
    slurm_conf: Path | None = None
    gres_conf: Path | None = None
    # The folder of Slurm's programs. None is the PATH.
    programs: Path | None = None
    gres_map: tuple[Address, ...] = ()
    # The value of --node-name.
    given_name: str | None = None
    host_names: tuple[str, ...] = ()
    environ: dict[str, str] = {}


def _gres_map(given: str) -> tuple[Address, ...]:
    if given.count(",") >= MAX_DEVICES:
        raise InputError(f"it lists over {MAX_DEVICES} devices; give those of this node alone")
    addresses: list[Address] = []
    for name in (each.strip() for each in given.split(",")):
        address = parse_device_name(name) or parse_device_file(name)
        if address is None:
            raise InputError(
                f"{quoted(name)} is not a device; list them in Slurm's order, each as an index, "
                "index.instance, a UUID or /dev/nvidiaN"
            )
        # A slice comes once for each of its compute instances.
        if address in addresses and address.instance_id is None:
            raise InputError(f"{brief(name)} is listed twice; give each device once")
        addresses.append(address)
    return tuple(addresses)


# fmt: off
OPTIONS = (
    Option("slurm", "auto|on|off", "auto", one_of("auto", "on", "off"),
           "Whether to show Slurm's jobs as owners. 'auto' does once it finds slurmd or a job."),
    Option("slurm-conf", "FILE", None, path,
           "The path of slurm.conf. Default: slurmd's, else SLURM_CONF, else the usual folders."),
    Option("slurm-bin", "DIR", None, existing_folder,
           "The folder of scontrol, sinfo, squeue and sacct, if they are not on the PATH."),
    Option("gres-conf", "FILE", None, path,
           "The path of gres.conf, if it is not beside slurm.conf."),
    Option("gres-map", "DEVICE,...", None, _gres_map,
           "The devices in the order of their GRES indexes, instead of what gres.conf implies."),
)
# fmt: on
