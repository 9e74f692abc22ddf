"""NVSwitches and their links, which only DCGM can read."""

from collections.abc import Mapping

from gpuwarden.base.options import Option
from gpuwarden.integrations import EntityContext, EntityIntegration, EntitySource
from gpuwarden.model.entities import EntityField, parse_entity_selector

_HELP = "Which NVSwitches to serve: f (everything), g[:LIST] (switches), i[:LIST] (links) or off."


class SwitchIntegration(EntityIntegration):
    """Serves the fields of the switches and links that --switch-devices chooses."""

    options = (Option("switch-devices", "SELECTOR", "f", parse_entity_selector, _HELP),)
    source_name, title = "nvswitch", "NVSwitch"
    prefixes = ("DCGM_FI_DEV_NVSWITCH_", "DCGM_FI_DEV_SXID_")

    @staticmethod
    def fields() -> Mapping[str, EntityField]:
        from gpuwarden.integrations.nvswitch.fields import BY_SPELLING

        return BY_SPELLING

    def source(self, context: EntityContext) -> EntitySource:
        from gpuwarden.integrations.nvswitch.source import SwitchSource

        return SwitchSource(self.selector, context)
