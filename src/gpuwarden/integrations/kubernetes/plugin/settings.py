"""What the device plugin offers, and how."""

from enum import StrEnum
from pathlib import Path

from msgspec import Struct

MAX_MPS_CLIENTS = 48


class MigStrategy(StrEnum):
    MIXED = "mixed"
    SINGLE = "single"


class Sharing(StrEnum):
    TIME_SLICING = "time-slicing"
    MPS = "mps"


class AllocateBy(StrEnum):
    ENVVAR = "envvar"
    CDI = "cdi"
    NODES = "nodes"


class PluginSettings(Struct, frozen=True, kw_only=True):
    folder: Path
    host_root: Path
    mig_strategy: MigStrategy
    replicas: int
    sharing: Sharing
    rename_shared: bool
    handover: AllocateBy
    cdi_kind: str
    driver_dir: Path | None
    mps_pipe_dir: Path
    mps_control: str
