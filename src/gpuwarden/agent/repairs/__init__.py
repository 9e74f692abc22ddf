"""Connects the repairs to a running agent: its commands, its background work and its workers."""
