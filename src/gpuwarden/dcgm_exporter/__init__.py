"""Runs the agent in place of dcgm-exporter, with its flags, variables, files and series."""
