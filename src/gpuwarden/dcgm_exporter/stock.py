"""Built-in equivalents of the files in dcgm-exporter's image, used when those are missing."""

from pathlib import Path

from gpuwarden.model import catalogue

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
STOCK_FILES = {
    DEFAULT_FILE: _CLASSIC,
    _FOLDER / "dcp-metrics-included.csv": _CLASSIC,
    _FOLDER / "1.x-compatibility-metrics.csv": _OF_1X,
}
