"""Replays recorded NVML calls beneath pynvml, in place of a simulated machine."""
