"""Speaks to Slurm: its cgroups, its files and its controller."""
