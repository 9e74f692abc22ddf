"""The settings of repairs."""

from pathlib import Path

from msgspec import Struct

from gpuwarden.model.fencing import Limit


class RepairSettings(Struct, frozen=True, kw_only=True):
    """The repair options by their keys, and the environment for nvidia-smi and the hooks."""

    nvidia_smi: str | None
    hooks_dir: Path | None
    reset_wait: float
    reset_timeout: float
    auto_reset: bool
    auto_reset_limit: int
    auto_reset_evict: bool
    quarantine: bool
    quarantine_limit: Limit
    pause_file: Path | None
    fence_command: Path | None
    verify_command: Path | None
    verify_timeout: float
    auto_reboot: bool
    reboot_command: Path | None
    restore_layout: bool
    environ: dict[str, str]

    @property
    def has_automation(self) -> bool:
        return self.quarantine or self.auto_reset
