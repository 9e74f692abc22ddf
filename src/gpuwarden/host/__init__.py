"""Reads the node's /proc, /sys and /dev."""
