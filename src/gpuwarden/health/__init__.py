"""Decides whether each device is healthy, and stores that for the next agent."""
