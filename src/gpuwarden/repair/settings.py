"""The settings of repairs."""

from pathlib import Path

from msgspec import Struct


class RepairSettings(Struct, frozen=True, kw_only=True):
    """The values of the repair options, and the environment for nvidia-smi and the hooks."""

    nvidia_smi: str | None
    hooks_dir: Path | None
    wait: float
    smi_timeout: float
    auto_reset: bool
    auto_reset_limit: int
    auto_reset_evict: bool
    environ: dict[str, str]
