"""The kinds of GPU that can be simulated, with their profiles of GPU and compute instances."""

from typing import NamedTuple

# The slices of a compute instance, by enum. The last two are the large one-slice profile, and one
# that no model has.
SLICES_BY_ENUM = (1, 2, 3, 4, 7, 8, 6, 1, 7)
_LARGE_ENUM = 7
# From Hopper on, the driver splits an instance into halves, quarters and eighths.
_SPANS = {1: 1, 2: 2, 3: 4, 4: 4, 7: 8}


class MigProfile(NamedTuple):
    """A profile of GPU instances. `size` and `starts` count memory slices."""

    name: str
    id: int
    enum: int
    compute_slices: int
    size: int
    starts: tuple[int, ...]
    max_count: int
    memory_mib: int
    multiprocessors: int


class Model(NamedTuple):
    name: str
    pci_device: int
    capability: tuple[int, int]
    # 0 for unified memory.
    memory_mib: int
    idle_watts: int
    max_watts: int
    profiles: tuple[MigProfile, ...] = ()
    nvlinks: int = 0
    gpm: bool = False
    hbm: bool = False
    ecc: bool = True
    fan: bool = False
    guest: bool = False
    # Passed through by a hypervisor that allows no reset.
    passthrough: bool = False

    @property
    def remaps_rows(self) -> bool:
        return self.ecc and self.capability >= (8, 0)

    @property
    def retires_pages(self) -> bool:
        return self.ecc and not self.remaps_rows

    @property
    def compute_slices(self) -> int:
        return max((profile.compute_slices for profile in self.profiles), default=0)


def _seven_slices(
    gb: tuple[int, int, int, int], mib: tuple[int, ...], sms: tuple[int, ...]
) -> tuple[MigProfile, ...]:
    """The profiles of a seven-slice GPU, from the memory of one, two, four and eight eighths.

    `sms` has the multiprocessors of a 1g, a 1g with twice the memory, a 2g, a 3g, a 4g and a 7g.
    """
    anywhere = tuple(range(7))
    return (
        MigProfile(f"1g.{gb[0]}gb", 19, 0, 1, 1, anywhere, 7, mib[0], sms[0]),
        MigProfile(f"1g.{gb[0]}gb+me", 20, 7, 1, 1, anywhere, 1, mib[0], sms[0]),
        MigProfile(f"1g.{gb[1]}gb", 15, 9, 1, 2, (0, 2, 4, 6), 4, mib[1], sms[1]),
        MigProfile(f"2g.{gb[1]}gb", 14, 1, 2, 2, (0, 2, 4), 3, mib[1], sms[2]),
        MigProfile(f"3g.{gb[2]}gb", 9, 2, 3, 4, (0, 4), 2, mib[2], sms[3]),
        MigProfile(f"4g.{gb[2]}gb", 5, 3, 4, 4, (0,), 1, mib[2], sms[4]),
        MigProfile(f"7g.{gb[3]}gb", 0, 4, 7, 8, (0,), 1, mib[3], sms[5]),
    )


_A30 = (
    MigProfile("1g.6gb", 14, 0, 1, 1, (0, 1, 2, 3), 4, 5952, 14),
    MigProfile("1g.6gb+me", 21, 7, 1, 1, (0, 1, 2, 3), 1, 5952, 14),
    MigProfile("2g.12gb", 5, 1, 2, 2, (0, 2), 2, 11968, 28),
    MigProfile("2g.12gb+me", 6, 8, 2, 2, (0, 2), 1, 11968, 28),
    MigProfile("4g.24gb", 0, 3, 4, 4, (0,), 1, 24000, 56),
)
_RTX_PRO_6000 = (
    MigProfile("1g.24gb", 14, 0, 1, 3, (0, 3, 6, 9), 4, 24192, 46),
    MigProfile("1g.24gb+me", 21, 7, 1, 3, (0, 3, 6, 9), 1, 24192, 46),
    MigProfile("1g.24gb+gfx", 47, 10, 1, 3, (0, 3, 6, 9), 4, 24192, 46),
    MigProfile("1g.24gb+me.all", 65, 15, 1, 3, (0, 3, 6, 9), 1, 24192, 46),
    MigProfile("1g.24gb-me", 67, 13, 1, 3, (0, 3, 6, 9), 4, 24192, 46),
    MigProfile("2g.48gb", 5, 1, 2, 6, (0, 6), 2, 48512, 94),
    MigProfile("2g.48gb+gfx", 35, 11, 2, 6, (0, 6), 2, 48512, 94),
    MigProfile("2g.48gb+me.all", 64, 16, 2, 6, (0, 6), 1, 48512, 94),
    MigProfile("2g.48gb-me", 66, 14, 2, 6, (0, 6), 2, 48512, 94),
    MigProfile("4g.96gb", 0, 3, 4, 12, (0,), 1, 97280, 188),
    MigProfile("4g.96gb+gfx", 32, 12, 4, 12, (0,), 1, 97280, 188),
)
_A100 = _seven_slices((5, 10, 20, 40), (4864, 9856, 19968, 40192), (14, 14, 28, 42, 56, 98))
_H100 = _seven_slices((10, 20, 40, 80), (9984, 20096, 40448, 80896), (16, 26, 32, 60, 64, 132))
_B200 = _seven_slices((23, 45, 90, 180), (20992, 45312, 91136, 182272), (18, 30, 36, 70, 72, 148))

# fmt: off
MODELS = {
    "a30": Model("NVIDIA A30", 0x20B7, (8, 0), 24576, 30, 165, _A30, hbm=True),
    "a100": Model("NVIDIA A100-SXM4-40GB", 0x20B0, (8, 0), 40960, 55, 400, _A100, 12, hbm=True),
    "a100-vm": Model("NVIDIA A100-SXM4-40GB", 0x20B0, (8, 0), 40960, 55, 400, _A100,
                     hbm=True, passthrough=True),
    "h100": Model("NVIDIA H100 80GB HBM3", 0x2330, (9, 0), 81559, 70, 700, _H100, 18,
                  gpm=True, hbm=True),
    "b200": Model("NVIDIA B200", 0x2901, (10, 0), 183359, 140, 1000, _B200, 18,
                  gpm=True, hbm=True),
    "rtxpro6000": Model("NVIDIA RTX PRO 6000 Blackwell Server Edition", 0x2BB5, (12, 0), 97887,
                        35, 600, _RTX_PRO_6000, gpm=True),
    "t4": Model("Tesla T4", 0x1EB8, (7, 5), 15360, 10, 70),
    "rtx4090": Model("NVIDIA GeForce RTX 4090", 0x2684, (8, 9), 24564, 20, 450,
                     ecc=False, fan=True),
    "gb10": Model("NVIDIA GB10", 0x2E12, (12, 1), 0, 5, 140, ecc=False),
    # It reports that it supports GPM, and fails every sample.
    "vgpu-fraction": Model("NVIDIA H100-20C", 0x2331, (9, 0), 20480, 0, 0,
                           gpm=True, ecc=False, guest=True),
}
# fmt: on


class ComputeProfile(NamedTuple):
    enum: int
    slices: int
    multiprocessors: int
    # The size of its placements.
    span: int
    starts: tuple[int, ...]
    max_count: int

    @property
    def id(self) -> int:
        return id_of(self.enum)

    @property
    def is_large(self) -> bool:
        return self.enum == _LARGE_ENUM


def id_of(enum: int) -> int:
    """Return a profile's id. Ids descend as enums ascend, so that mixing them up fails."""
    return 16 - enum


def compute_profiles(model: Model, host: MigProfile) -> list[ComputeProfile]:
    """Return the profiles that fit into a GPU instance with the profile `host`."""
    is_aligned, room = model.capability >= (9, 0), host.compute_slices
    found = []
    for enum, slices in enumerate(SLICES_BY_ENUM[:_LARGE_ENUM]):
        alike = [each for each in model.profiles if each.compute_slices == slices]
        if not alike or slices > room or (slices, room) == (3, 4):
            continue
        span = _SPANS[slices] if is_aligned else slices
        starts = tuple(range(0, room - slices + 1, span if is_aligned else 1))
        count = min(len(starts), room // slices)
        found.append(ComputeProfile(enum, slices, alike[0].multiprocessors, span, starts, count))
    large = max(each.multiprocessors for each in model.profiles if each.compute_slices == 1)
    if found[0].multiprocessors < large <= host.multiprocessors:
        starts = tuple(range(0, room, 2))
        found.append(ComputeProfile(_LARGE_ENUM, 1, large, 2, starts, len(starts)))
    return found
