"""The worker process and its supervisor: the only users of NVML."""
