"""Settings, wiring and the cycle."""
