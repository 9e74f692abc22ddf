"""Kubeconfigs and their credentials, for the agent and for `gpuwarden cluster`.

No library reads them. lightkube, which the first release used, refuses `exec` plugins of version
v1, and ignores `proxy-url` and `tls-server-name`.
"""
