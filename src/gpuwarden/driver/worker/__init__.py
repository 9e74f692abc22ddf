"""What runs inside the worker process. The agent process imports none of it."""
