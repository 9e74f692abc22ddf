"""Connects the repairs to the running agent."""
