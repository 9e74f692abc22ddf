"""Built-in equivalents of the files in dcgm-exporter's image, used when those are missing."""

from pathlib import Path

from gpuwarden.model import catalogue
from gpuwarden.model.counters import Counter, stock_counter

_FOLDER = Path("/etc/dcgm-exporter")
DEFAULT_FILE = _FOLDER / "default-counters.csv"
# It is of version 2, and every setting in it has its default.
STOCK_CONFIG = _FOLDER / "config.yaml"

_CLASSIC = tuple(name for name in catalogue.DEFAULT_NAMES if name != "DCGM_FI_DEV_FB_TOTAL")
_OF_1X = tuple(
    f"dcgm_{name}"
    for name in (
        *("sm_clock", "memory_clock", "memory_temp", "gpu_temp", "power_usage"),
        *("total_energy_consumption", "pcie_replay_counter", "gpu_utilization"),
        *("mem_copy_utilization", "enc_utilization", "dec_utilization", "xid_errors"),
        *("fb_free", "fb_used", "nvlink_bandwidth_total", "fi_prof_gr_engine_active"),
        *("fi_prof_pipe_tensor_active", "fi_prof_dram_active"),
        *("fi_prof_pcie_tx_bytes", "fi_prof_pcie_rx_bytes"),
    )
)
_FILES = {
    DEFAULT_FILE: _CLASSIC,
    _FOLDER / "dcp-metrics-included.csv": _CLASSIC,
    _FOLDER / "1.x-compatibility-metrics.csv": _OF_1X,
}


def stock_counters(path: Path) -> list[Counter] | None:
    """Give the counters of the stock file at this path, or None if there is no such file."""
    return [stock_counter(name) for name in _FILES[path]] if path in _FILES else None
