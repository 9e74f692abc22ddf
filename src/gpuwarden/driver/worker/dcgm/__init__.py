"""The worker that reads DCGM instead of NVML."""
