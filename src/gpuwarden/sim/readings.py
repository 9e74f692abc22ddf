"""The raw values that a GPU's faults change, which the simulated NVML and DCGM both serve."""

from gpuwarden.sim.state import Gpu

_IDLE = 0x1
# The general bit of a hardware slowdown, 0x08, comes with each of its two named causes.
_REASONS = {
    "power-cap": 0x04,
    "hw-slowdown": 0x08,
    "sw-thermal": 0x20,
    "hw-thermal": 0x48,
    "power-brake": 0x88,
}
_WORN_SRAM_ERRORS = 5


def clock_event_reasons(gpu: Gpu) -> int:
    mask = 0 if gpu.ratio else _IDLE
    for name in gpu.conditions:
        mask |= _REASONS.get(name, 0)
    return mask


def slowdown_nanoseconds(gpu: Gpu, cause: str, now: float) -> int:
    return round(gpu.total_at(cause, now) * 1e9)


def corrected_errors(gpu: Gpu, now: float, *, is_aggregate: bool) -> int:
    return round(gpu.total_at("ecc-storm", now) + is_aggregate * gpu.earlier_corrected_errors)


def sram_errors(gpu: Gpu) -> int:
    """Count the uncorrectable errors in SRAM. All are from before this boot."""
    return _WORN_SRAM_ERRORS * gpu.amount("sram")


def max_pcie_generation(gpu: Gpu) -> int:
    return 5 if gpu.model.capability >= (9, 0) else 4


def pcie_generation(gpu: Gpu) -> int:
    return 1 if "pcie-idle" in gpu.conditions and not gpu.ratio else max_pcie_generation(gpu)


def pcie_width(gpu: Gpu) -> int:
    return gpu.amount("pcie-width") or 16


def pcie_replays(gpu: Gpu, now: float) -> int:
    return round(gpu.total_at("pcie-replays", now))


def bit_error_ratio(gpu: Gpu) -> tuple[int, int]:
    """Return the mantissa and the negated exponent. A link without errors reads 15e-255."""
    return (3, 9) if "nvlink-errors" in gpu.conditions else (15, 255)
