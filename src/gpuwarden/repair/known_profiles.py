"""The profiles of well-known GPUs, since NVML may list none while MIG is off.

They only serve to refuse a layout before the mode is changed. Once it is on, NVML's own decide.
"""

from gpuwarden.model.setups import MigProfile

_NVIDIA = 0x10DE


def _seven_slices(one: int, two: int, four: int, eight: int) -> tuple[MigProfile, ...]:
    """Return a GPU's profiles, given the gigabytes in one, two, four and eight memory slices."""
    return (
        MigProfile(f"1g.{one}gb", 19, 1, most=7, size=1, starts=tuple(range(7))),
        MigProfile(f"1g.{one}gb+me", 20, 1, most=1, size=1, starts=tuple(range(7))),
        MigProfile(f"1g.{two}gb", 15, 1, most=4, size=2, starts=(0, 2, 4, 6)),
        MigProfile(f"2g.{two}gb", 14, 2, most=3, size=2, starts=(0, 2, 4)),
        MigProfile(f"3g.{four}gb", 9, 3, most=2, size=4, starts=(0, 4)),
        MigProfile(f"4g.{four}gb", 5, 4, most=1, size=4, starts=(0,)),
        MigProfile(f"7g.{eight}gb", 0, 7, most=1, size=8, starts=(0,)),
    )


_BY_DEVICE_ID = {
    0x20B7: (  # A30
        MigProfile("1g.6gb", 14, 1, most=4, size=1, starts=(0, 1, 2, 3)),
        MigProfile("1g.6gb+me", 21, 1, most=1, size=1, starts=(0, 1, 2, 3)),
        MigProfile("2g.12gb", 5, 2, most=2, size=2, starts=(0, 2)),
        MigProfile("2g.12gb+me", 6, 2, most=1, size=2, starts=(0, 2)),
        MigProfile("4g.24gb", 0, 4, most=1, size=4, starts=(0,)),
    ),
    0x2BB5: (  # RTX PRO 6000 Blackwell Server Edition
        MigProfile("1g.24gb", 14, 1, most=4, size=3, starts=(0, 3, 6, 9)),
        MigProfile("1g.24gb+me", 21, 1, most=1, size=3, starts=(0, 3, 6, 9)),
        MigProfile("1g.24gb+gfx", 47, 1, most=4, size=3, starts=(0, 3, 6, 9)),
        MigProfile("1g.24gb+me.all", 65, 1, most=1, size=3, starts=(0, 3, 6, 9)),
        MigProfile("1g.24gb-me", 67, 1, most=4, size=3, starts=(0, 3, 6, 9)),
        MigProfile("2g.48gb", 5, 2, most=2, size=6, starts=(0, 6)),
        MigProfile("2g.48gb+gfx", 35, 2, most=2, size=6, starts=(0, 6)),
        MigProfile("2g.48gb+me.all", 64, 2, most=1, size=6, starts=(0, 6)),
        MigProfile("2g.48gb-me", 66, 2, most=2, size=6, starts=(0, 6)),
        MigProfile("4g.96gb", 0, 4, most=1, size=12, starts=(0,)),
        MigProfile("4g.96gb+gfx", 32, 4, most=1, size=12, starts=(0,)),
    ),
    **dict.fromkeys((0x20B0, 0x20B1, 0x20F1), _seven_slices(5, 10, 20, 40)),  # A100 40 GB
    **dict.fromkeys((0x20B2, 0x20B5, 0x2330, 0x2331), _seven_slices(10, 20, 40, 80)),  # A100, H100
    0x2335: _seven_slices(18, 35, 71, 141),  # H200
    0x2901: _seven_slices(23, 45, 90, 180),  # B200
}


def known_profiles(pci_device_id: int) -> tuple[MigProfile, ...]:
    """Return a model's profiles, if known. As in NVML, the id's lower half is the vendor."""
    return _BY_DEVICE_ID.get(pci_device_id >> 16, ()) if pci_device_id & 0xFFFF == _NVIDIA else ()
