"""Slurm: names the jobs that hold devices, drains the node, and has it rebooted."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from gpuwarden.base.errors import InputError
from gpuwarden.integrations import Context, Environment, Integration, Parts, Validation
from gpuwarden.integrations.slurm.settings import OPTIONS, SlurmSettings
from gpuwarden.model.owners import SLURM

_FILE_KEYS = ("slurm_conf", "slurm_bin", "gres_conf", "gres_map")


@dataclass(frozen=True)
class SlurmIntegration(Integration):
    """Builds Slurm's source and fence. Without `settings` it is off, for the reason `why_off`."""

    options = OPTIONS

    settings: SlurmSettings | None
    why_off: str = ""

    @classmethod
    def configure(cls, values: Mapping[str, Any], environment: Environment) -> Self:
        is_configured = values["slurm"] == "on" or any(values[key] for key in _FILE_KEYS)
        is_named = any(key in environment.given for key in ("slurm", "host_root", *_FILE_KEYS))
        # A real node's jobs have nothing to do with the demo's GPUs.
        if values["slurm"] == "off" or (values["demo"] and not is_configured):
            return cls(None, "that is off")
        if environment.is_simulated and not is_named:
            return cls(None, "a simulated machine leaves Slurm alone")
        settings = SlurmSettings(
            is_configured=is_configured,
            host_root=values["host_root"],
            slurm_conf=values["slurm_conf"],
            gres_conf=values["gres_conf"],
            programs=values["slurm_bin"],
            gres_map=values["gres_map"] or (),
            given_name=values["node_name"],
            host_names=environment.host_names,
            environ=environment.program_variables,
        )
        return cls(settings)

    def build(self, context: Context) -> Parts:
        from gpuwarden.owners.source import SourceOff

        if self.settings is None:
            cause = f"Slurm's jobs are not shown, since {self.why_off}"
            return Parts(owner_sources=[SourceOff(SLURM, cause, "give --slurm auto")])
        from gpuwarden.integrations.slurm.fence import Drain
        from gpuwarden.integrations.slurm.limiter import DrainLimiter
        from gpuwarden.integrations.slurm.rebooter import SlurmRebooter
        from gpuwarden.integrations.slurm.source import SlurmSource

        source = SlurmSource(self.settings, context)
        drain = Drain(source.nodes, context.clock)
        return Parts(
            owner_sources=[source],
            expectations=[source.expectation],
            fences=[drain],
            limiters=[DrainLimiter(drain)],
            rebooters=[SlurmRebooter(drain)],
        )

    def validate(self, result: Validation) -> None:
        from gpuwarden.integrations.slurm.conf_syntax import ConfError, ConfReader

        if self.settings is None:
            return
        reader = ConfReader()  # gres.conf's includes may need slurm.conf's cluster name
        files = {"slurm.conf": self.settings.slurm_conf, "gres.conf": self.settings.gres_conf}
        for title, path in files.items():
            if path:
                result.checked.append(f"syntax of {title}")
                try:
                    reader.lines(path)
                except (InputError, ConfError) as error:  # the agent would start without it
                    result.warnings.append(str(error))
