"""The client behind `gpuwarden cluster`. It runs on a user's machine, which may not be Linux."""
