"""Resets and MIG layouts. It reaches the driver and the schedulers through `ports`."""
