"""The reasons for which /health fails while the cycle runs. Each is empty when it does not hold."""

from collections.abc import Sequence

from gpuwarden.agent.settings import Settings
from gpuwarden.host.device_files import DeviceFiles
from gpuwarden.model.sample import Outage, Sample
from gpuwarden.model.snapshot import Device, SourceStatus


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


def lack_of_gpus(settings: Settings, driver: SourceStatus, devices: Sequence[Device]) -> str:
    """Say why no GPU is served, under dcgm-exporter's --health-require-gpus."""
    if not (settings.dialect and settings.dialect.requires_gpus):
        return ""
    cause = driver.problem or ("" if devices else "no device is selected")
    return cause and f"no GPU is served: {cause}"
