"""The settings of repairs."""

from pathlib import Path

from msgspec import Struct


class RepairSettings(Struct, frozen=True, kw_only=True):
    """The repair options by their keys, and the environment for nvidia-smi and the hooks."""

    nvidia_smi: str | None
    hooks_dir: Path | None
    reset_wait: float
    reset_timeout: float
    auto_reset: bool
    auto_reset_limit: int
    auto_reset_evict: bool
    environ: dict[str, str]
