"""`gpuwarden cluster`, which is also `kubectl gpuwarden`."""

import click

from gpuwarden.cli.cluster_cancel import cancel
from gpuwarden.cli.cluster_options import fleet_options
from gpuwarden.cli.cluster_pause import pause, resume
from gpuwarden.cli.cluster_repairs import clear, mig, reset
from gpuwarden.cli.cluster_status import status

_EXAMPLES = """\b
Examples:
  gpuwarden cluster status
  gpuwarden cluster reset gpu-node-17 3
  gpuwarden cluster mig apply --selector pool=inference '1g.10gb*7' --dry-run
  kubectl gpuwarden --context staging pause --reason 'driver upgrade'
"""


@click.group(epilog=_EXAMPLES, commands=[status, reset, clear, cancel, mig, pause, resume])
@fleet_options
def cluster() -> None:
    """Look at a Kubernetes fleet and repair it, with only a kubeconfig."""
