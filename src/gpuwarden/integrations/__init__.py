"""One folder for each system that the agent works with."""
