"""Finds out whether the agent has lost its access to a device file, which fails /health."""

from gpuwarden.host.device_files import DeviceFiles
from gpuwarden.model.sample import Outage, Sample


def revoked_access(files: DeviceFiles, message: Sample | Outage) -> str:
    """Name a device file that the agent could open before, and no longer can."""
    reports = message.reports if isinstance(message, Sample) else ()
    revoked = files.revoked(each.gpu.minor for each in reports if each.gpu.minor is not None)
    if not revoked:
        return ""
    return (
        f"the agent may no longer open {revoked[0]}, as happens to a container on "
        "'systemctl daemon-reload'; restart it"
    )
