"""Runs maintenance on GPUs, one repair at a time, and finishes or undoes it after a crash.

`runner` locks, fences, waits and releases. What happens in between is a `Procedure`, one file each
in `procedures/`. The driver and the schedulers are reached only through `context`.
"""
