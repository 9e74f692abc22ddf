"""An agent that tells Prometheus what every NVIDIA GPU and MIG slice is doing."""

__version__ = "0.1.0"
