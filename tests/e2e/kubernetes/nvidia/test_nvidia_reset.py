"""A reset that pauses NVIDIA's device plugin, which runs in a DaemonSet as the operator's does."""

from nvidia_stack import MockDriver, device_plugin_pod, wait_until_offered
from operator_stack import OperatorStack
from rigs.agent import TIMEOUT, wait_for
from rigs.gpu_operator import PAUSED


def test_running_and_waiting_pods_outlast_the_pause(cluster, pods, plain_node):
    node, stack = plain_node, OperatorStack(cluster, plain_node.machine)
    verifying = node.folder / "verifying"
    body = f"touch {verifying}; while [ -e {verifying} ]; do sleep 0.1; done"
    with device_plugin_pod(cluster, stack, MockDriver(like=node.machine)):
        verify = node.script(node.folder / "verify", body)
        agent, before = node.serve("--gpu-operator", "--verify-command", verify), stack.labels()
        pods.create("running", resource="nvidia.com/gpu")
        held = pods.environment("running")["NVIDIA_VISIBLE_DEVICES"]
        (free,) = {node.gpu(each)["uuid"] for each in (0, 1)} - {held}
        containers = pods.running("running")["status"]["containerStatuses"]

        reset = node.begin("reset", free, "--yes")
        wait_for(verifying.exists, lambda: agent.log)
        assert (set(stack.labels().values()), stack.pods()) == ({PAUSED}, [])
        wait_until_offered(cluster, 0)
        pods.create("waiting", resource="nvidia.com/gpu")
        agent.until(lambda scrape: scrape.find("gpuwarden_owner_info", pod="running", UUID=held))
        verifying.unlink()
        said, _ = reset.communicate(timeout=TIMEOUT)
        print(said)
        assert (reset.returncode, stack.labels()) == (0, before), said

        wait_until_offered(cluster, 2)
        assert pods.environment("waiting")["NVIDIA_VISIBLE_DEVICES"] == free
        assert pods.running("running")["status"]["containerStatuses"] == containers
        assert not stack.node()["spec"].keys() & {"taints", "unschedulable"}
