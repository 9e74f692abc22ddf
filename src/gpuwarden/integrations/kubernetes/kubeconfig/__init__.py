"""Kubeconfigs and their credentials, for the agent and for `gpuwarden cluster`."""
