"""Which GPUs their NVLinks force to be reset together."""

from collections.abc import Mapping

from gpuwarden.model.devices import Gpu
from gpuwarden.model.setups import Traits

_AMPERE = 8


def needs_fabric_manager(traits: Traits) -> bool:
    """Whether the GPU can be reset alone only with the Fabric Manager's help."""
    return traits.has_switch and traits.generation == _AMPERE


def reset_group(gpu: Gpu, traits: Mapping[Gpu, Traits], *, lacks_fabric_manager: bool) -> set[Gpu]:
    """From Ampere on a GPU goes alone, though Ampere behind a switch needs the Fabric Manager."""
    own = traits.get(gpu, Traits())
    if own.has_switch and (
        own.generation < _AMPERE or (own.generation == _AMPERE and lacks_fabric_manager)
    ):
        return {other for other, theirs in traits.items() if theirs.has_switch}
    group, news = set[Gpu](), {gpu}
    while news:
        group |= news
        linked = (each for each in map(traits.get, news) if each and each.generation < _AMPERE)
        buses = {bus_id.upper() for each in linked for bus_id in each.peers}
        news = {other for other in traits if other.pci_bus_id.upper() in buses} - group
    return group
