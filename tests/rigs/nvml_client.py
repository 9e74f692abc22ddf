"""Holds the simulated library open under a name: python nvml_client.py MACHINE NAME."""

import sys
import time
from pathlib import Path

import pynvml

from gpuwarden.sim.nvml import Library

pynvml.nvmlLib = Library(Path(sys.argv[1]))
pynvml.nvmlInit()
Path("/proc/self/comm").write_text(sys.argv[2])
print(flush=True)
time.sleep(120)
