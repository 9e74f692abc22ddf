"""Carries out the GpuRepair resources of this node."""
