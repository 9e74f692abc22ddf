"""Runs the agent's repairs and health tracker through random events, in virtual time."""
