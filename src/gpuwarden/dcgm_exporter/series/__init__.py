"""Serves the hardware's series with dcgm-exporter's labels, and adds its DCGM_EXP_* families."""
