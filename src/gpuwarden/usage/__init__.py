"""Counts what each owner uses, and keeps the records."""
