"""`make hardware`: checks the agent on a real GPU, only reading, and records its NVML calls."""
