"""The real DCGM over NVIDIA's mock NVML, with a configuration and a kernel log of our own."""

import json
import os
import subprocess
import time
from pathlib import Path

from rigs.agent import TIMEOUT, Agent, wait_for

MIB = 2**20
GPUS = range(3)


def uuid(gpu):
    return f"GPU-0a0b0c0d-0000-4000-8000-{gpu:012}"


def bus(gpu):
    return f"0000:{0x21 + gpu:02x}:00"


def _device(gpu):
    """Describe one mock GPU. No two read alike, so that a value on the wrong one shows."""
    return {
        "index": gpu,
        "uuid": uuid(gpu),
        "serial": f"77{gpu}",
        "minor_number": len(GPUS) - 1 - gpu,
        "pci": {"bus_id": f"{bus(gpu)}.0"},
        "thermal": {
            "temperature_gpu_c": 41 + gpu,
            "temperature_memory_c": 51 + gpu,
            "shutdown_threshold_c": 96,
            "slowdown_threshold_c": 91,
            "max_operating_c": 86,
        },
        "power": {
            "management_supported": True,
            "current_draw_mw": 201_500 + 1000 * gpu,
            "default_limit_mw": 600_000,
            "enforced_limit_mw": 550_000,
            "min_limit_mw": 150_000,
            "max_limit_mw": 650_000,
            "total_energy_consumption_mj": 9_000_000 + gpu,
        },
        "utilization": {"gpu": 20 + 20 * gpu, "memory": 10 + gpu},
        "memory": {
            "total_bytes": 40_000 * MIB,
            "reserved_bytes": 500 * MIB,
            "used_bytes": (1000 + gpu) * MIB,
            "free_bytes": (38_500 - gpu) * MIB,
        },
    }


def _configuration(architecture):
    major = {"ampere": 8, "hopper": 9}[architecture]
    return {
        "version": "1.0",
        "system": {
            "driver_version": "590.11.22",
            "nvml_version": "13.590.11.22",
            "cuda_version": "13.0",
            "cuda_version_major": 13,
        },
        "device_defaults": {
            "name": "NVIDIA Mock",
            "brand": "nvidia",
            "architecture": architecture,
            "compute_capability": {"major": major, "minor": 0},
            "vbios_version": "90.01.02.03.04",
            "inforom": {"image_version": "M.1", "oem_object": "2.2", "ecc_object": "3.3"},
            "pci": {"device_id": 0x123410DE},
            "pcie": {
                "max_link_gen": 5,
                "current_link_gen": 4,
                "max_link_width": 16,
                "current_link_width": 8,
            },
            "bar1_memory": {
                "total_bytes": 900 * MIB,
                "used_bytes": 100 * MIB,
                "free_bytes": 800 * MIB,
            },
            "clocks": {
                f"{clock}_{kind}": megahertz + step
                for clock, megahertz in {"graphics": 1100, "sm": 1200, "memory": 1300}.items()
                for kind, step in {"current": 0, "max": 500}.items()
            },
            "ecc": {"mode_current": "enabled", "mode_pending": "enabled"},
            "remapped_rows": {"correctable": 3},
            "fabric": {
                "cluster_uuid": "00000000-0000-0000-0000-0000000000c1",
                "clique_id": 5,
                "state": "completed",
            },
            "persistence_mode": "enabled",
            "performance_state": "P2",
            # The mock has GPM to give even where DCGM would want its closed module.
            "gpm": {"supported": True},
        },
        "devices": [_device(gpu) for gpu in GPUS],
    }


class Stack:
    def __init__(self, folder):
        self.folder = folder
        self.socket = folder / "engine.sock"
        self.engine = None
        self._agents = []
        self._configure("config.json", _configuration("hopper"))
        os.mkfifo(folder / "kmsg")
        self._kernel_log = os.open(folder / "kmsg", os.O_RDWR)
        self.environ = {
            "LD_LIBRARY_PATH": f"{os.environ['E2E_DCGM']}:{os.environ['E2E_MOCK_NVML']}",
            "MOCK_NVML_CONFIG": str(folder / "config.json"),
            "MOCK_NVML_OVERRIDES": str(folder / "overrides.json"),
            "__DCGM_TEST_KMSG_FILENAME__": str(folder / "kmsg"),
        }

    def _configure(self, name, content):
        draft = self.folder / "draft"
        draft.write_text(json.dumps(content))
        return draft.replace(self.folder / name)

    def without_gpm(self):
        """The variables under which the agent's own NVML sees the same GPUs without GPM."""
        configuration = _configuration("ampere")
        configuration["device_defaults"]["gpm"]["supported"] = False
        return {"MOCK_NVML_CONFIG": self._configure("ampere.json", configuration)}

    def add_switches(self, sent):
        """Give DCGM's mock of NVSDM switches. `sent` has the counters, by switch and port."""
        # NVSDM's numbers for a port's 64-bit counter of sent data, and for a healthy switch.
        counter = {"type": 1, "field": 121, "value_type": 2, "status": 0}
        healthy = {"type": 2, "dev_id": 1, "vendor_id": 1, "health_state": 0, "fields": []}
        ports = {}
        for (switch, _), count in sorted(sent.items()):
            port = {"lid": switch + 1, "fields": [counter | {"value": count}]}
            ports.setdefault(switch, []).append(port)
        devices = [healthy | {"ports": each} for each in ports.values()]
        path = self._configure("nvsdm.json", {"devices": devices})
        self.environ["DCGM_NVSDM_MOCK_YAML"] = str(path)

    def change(self, gpu, **settings):
        """Change a GPU's settings in place of all earlier changes. It shows within a second."""
        self._configure("overrides.json", {"version": 1, "devices": {str(gpu): settings}})

    def log_xid(self, gpu, code, *, is_old=False):
        stamp = 1 if is_old else round(time.clock_gettime(time.CLOCK_BOOTTIME) * 1e6)
        line = f"4,1,{stamp},-;NVRM: Xid (PCI:{bus(gpu)}): {code}, pid=1, name=job\n"
        os.write(self._kernel_log, line.encode())

    def start_engine(self, folder=None, **variables):
        """Start nv-hostengine, and return the options that name it."""
        folder = folder or os.environ["E2E_DCGM"]
        libraries = {"LD_LIBRARY_PATH": f"{folder}:{os.environ['E2E_MOCK_NVML']}"}
        self.socket.unlink(missing_ok=True)
        self.engine = subprocess.Popen(
            [
                Path(folder, "nv-hostengine"),
                "-n",
                "-d",
                self.socket,
                "-f",
                self.folder / "engine.log",
            ],
            env=self.environ | libraries | variables,
            stdout=subprocess.DEVNULL,
        )
        wait_for(self.socket.exists)
        return "--dcgm-engine", self.socket

    def stop_engine(self):
        if self.engine:
            self.engine.kill()
            self.engine.wait(TIMEOUT)

    def serve(self, *args, **variables):
        folder = self.folder / f"agent{len(self._agents)}"
        folder.mkdir()
        defaults = {"GPUWARDEN_INTERVAL": "1s", "GPUWARDEN_KERNEL_LOG": "false"}
        self._agents.append(Agent(folder, *args, **self.environ | defaults | variables))
        return self._agents[-1]

    def stop(self):
        for agent in self._agents:
            agent.stop()
        self.stop_engine()
        os.close(self._kernel_log)
