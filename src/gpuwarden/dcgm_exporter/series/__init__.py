"""The series of dcgm-exporter."""
