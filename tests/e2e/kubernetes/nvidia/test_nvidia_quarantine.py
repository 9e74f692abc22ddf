"""The quarantine beside NVIDIA's DRA driver and device plugin.

The mock can neither be reset nor show the agent an XID. So the agent has a simulated machine, and
NVIDIA's programs have a mock with the same UUIDs and minors.
"""

from fencing import go_through_a_quarantine
from nvidia_stack import MockDriver, device_plugin, dra_driver
from plugins import DRA_API


# First, since the node's capacity shows a device plugin for five minutes after it has gone.
def test_beside_the_dra_driver(cluster, pods, plain_node):
    with dra_driver(cluster, MockDriver(like=plain_node.machine)):
        go_through_a_quarantine(cluster, pods, plain_node, claim="any")
    cluster.call("DELETE", f"{DRA_API}/resourceslices")


def test_beside_the_device_plugin(cluster, pods, plain_node):
    with device_plugin(cluster, MockDriver(like=plain_node.machine)):
        go_through_a_quarantine(cluster, pods, plain_node, resource="nvidia.com/gpu")
