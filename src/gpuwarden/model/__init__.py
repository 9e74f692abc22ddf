"""Frozen values and the field catalogue. No I/O."""
