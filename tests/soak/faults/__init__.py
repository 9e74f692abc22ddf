"""Events that take time. Each gets a GPU, which some ignore, and its length in seconds."""

from soak.faults.gpus import GpuFaults
from soak.faults.processes import ProcessFaults
from soak.faults.repairs import Repairs


class Faults(Repairs, GpuFaults, ProcessFaults):
    """Has a method for each kind of fault."""
