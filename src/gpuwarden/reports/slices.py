"""Finds the smallest MIG profile of a GPU model that has room for a workload."""

import re
from typing import NamedTuple

# A slice has as little as 89 % of the gigabytes in its name, and a workload needs some margin.
_USABLE_MEMORY = 0.8
_USABLE_COMPUTE = 0.9


class _Model(NamedTuple):
    # Of the name that NVML gives. A vGPU's name must not match.
    pattern: str
    compute_slices: int
    # Smallest first, and without the one that takes the whole GPU.
    profiles: str


_MODELS = (
    _Model("A30", 4, "1g.6gb 2g.12gb"),
    _Model("A100-(SXM4|PCIE)-40GB", 7, "1g.5gb 1g.10gb 2g.10gb 3g.20gb 4g.20gb"),
    _Model(
        "A100-SXM4-80GB|A100 80GB PCIe|H100 80GB HBM3|H100 PCIe",
        7,
        "1g.10gb 1g.20gb 2g.20gb 3g.40gb 4g.40gb",
    ),
    _Model("H100 NVL", 7, "1g.12gb 1g.24gb 2g.24gb 3g.47gb 4g.47gb"),
    _Model("H200( NVL)?", 7, "1g.18gb 1g.35gb 2g.35gb 3g.71gb 4g.71gb"),
    _Model("B200", 7, "1g.23gb 1g.45gb 2g.45gb 3g.90gb 4g.90gb"),
    _Model("RTX PRO 6000 Blackwell Server Edition", 4, "1g.24gb 2g.48gb"),
)
_PROFILE = re.compile(r"([0-9])g\.([0-9]{1,3})gb")


def smaller_slice(model: str, held_profile: str, activity: float, memory: int) -> str | None:
    """Return the smallest profile that fits, if the model is known and it is less than was held.

    `held_profile` is empty for a whole GPU, and `activity` is a fraction of what was held.
    """
    name = model.removeprefix("NVIDIA ")
    known = next((each for each in _MODELS if re.fullmatch(each.pattern, name)), None)
    # A profile such as 1g.10gb+me was chosen for engines that the others lack.
    if known is None or (held_profile and not _PROFILE.fullmatch(held_profile)):
        return None
    held = _size(held_profile) if held_profile else (known.compute_slices, 1000)
    for profile in known.profiles.split():
        compute, gigabytes = size = _size(profile)
        is_smaller = size != held and compute <= held[0] and gigabytes <= held[1]
        has_memory = memory <= gigabytes * 2**30 * _USABLE_MEMORY
        if is_smaller and has_memory and activity * held[0] <= compute * _USABLE_COMPUTE:
            return profile
    return None


def _size(profile: str) -> tuple[int, int]:
    compute, gigabytes = profile.removesuffix("gb").split("g.")
    return int(compute), int(gigabytes)
