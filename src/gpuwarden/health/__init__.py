"""Whether each device is healthy, decided without any I/O."""
