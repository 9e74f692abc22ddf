"""Immutable values that several packages share, and the field catalogue. It does no I/O."""

# Structs that are made by the hundred have gc=False, and must stay out of reference cycles.
