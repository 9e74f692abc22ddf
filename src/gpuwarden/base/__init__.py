"""Plumbing that knows nothing of GPUs: errors, text, files, threads, programs and tasks."""
