"""NVIDIA's CPUs and their cores, from the files that DCGM reads too."""

from collections.abc import Mapping

from gpuwarden.base.options import Option
from gpuwarden.integrations import EntityContext, EntityIntegration, EntitySource
from gpuwarden.model.entities import EntityField, parse_entity_selector

_HELP = "Which Grace CPUs to serve: f (everything), g[:LIST] (CPUs), i[:LIST] (cores) or off."


class GraceIntegration(EntityIntegration):
    """Serves the fields of the CPUs and cores that --cpu-devices chooses."""

    options = (Option("cpu-devices", "SELECTOR", "f", parse_entity_selector, _HELP),)
    source_name, title = "cpu", "CPU"
    prefixes = ("DCGM_FI_DEV_CPU_", "DCGM_FI_DEV_SYSIO_", "DCGM_FI_DEV_MODULE_POWER_")

    @staticmethod
    def fields() -> Mapping[str, EntityField]:
        from gpuwarden.integrations.grace.fields import BY_SPELLING

        return BY_SPELLING

    def source(self, context: EntityContext) -> EntitySource:
        from gpuwarden.integrations.grace.source import CpuSource

        return CpuSource(self.selector, context)
