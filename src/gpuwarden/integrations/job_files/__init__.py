"""Jobs of any scheduler, from the files that its prolog writes."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from gpuwarden.base.options import Option, path
from gpuwarden.integrations import Context, Environment, Integration, Parts

_HELP = "A folder with a file of job ids for each device, as dcgm-exporter reads it."


@dataclass(frozen=True)
class JobFileIntegration(Integration):
    """Names the jobs that --hpc-job-mapping-dir lists."""

    options = (Option("hpc-job-mapping-dir", "DIR", None, path, _HELP),)

    folder: Path | None

    @classmethod
    def configure(cls, values: Mapping[str, Any], environment: Environment) -> Self:
        return cls(values["hpc_job_mapping_dir"])

    def build(self, context: Context) -> Parts:
        if self.folder is None:
            return Parts()
        from gpuwarden.integrations.job_files.source import JobFolder

        return Parts(owner_sources=[JobFolder(self.folder, context)], caveats=[_unfenced_warning])


def _unfenced_warning(fence_names: Collection[str]) -> str | None:
    """Return the warning, unless Slurm or the site's own program keeps the jobs off."""
    if "drain" in fence_names or "program" in fence_names:
        return None
    return "Nothing keeps new jobs off it meanwhile: take the node offline in your scheduler."
