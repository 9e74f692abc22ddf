"""From a snapshot to the bytes that Prometheus reads."""
