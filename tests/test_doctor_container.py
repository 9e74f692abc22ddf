"""What doctor says of a container that NVIDIA's toolkit, or the pod's author, gave too little."""

import json
import time

import pytest

from gpuwarden.sim.state import Store
from rigs.slurm import write

CDI = {"NVIDIA_CTK_LIBCUDA_DIR": "/usr/lib64"}


def about_rights(repair_node, word, **variables):
    findings = json.loads(repair_node.run("doctor", "--json", **variables).stdout)["findings"]
    return [each for each in findings if each["area"] == "rights" and word in each["text"]]


@pytest.fixture
def host(repair_node):
    (root := repair_node.folder / "host").mkdir()
    repair_node.variables["GPUWARDEN_HOST_ROOT"] = root
    return root


def test_a_toolkit_that_ignores_the_monitor_variable(repair_node):
    with Store(repair_node.machine.folder).changing(time.monotonic) as state:
        state.privileged = False
    asked = CDI | {"NVIDIA_MIG_MONITOR_DEVICES": "all"}
    (finding,) = about_rights(repair_node, "ignores that variable", **asked)
    assert (finding["level"], "driver.managementDevice" in finding["remedy"]) == ("problem", True)
    assert about_rights(repair_node, "ignores that variable", **CDI) == []
    write(repair_node.machine.folder / "dev/nvidia-caps/nvidia-cap2", "")
    assert about_rights(repair_node, "ignores that variable", **asked) == []


def test_a_gpu_that_the_toolkit_left_out(repair_node, host):
    for index in (0, 1):
        gpu = repair_node.gpu(index)
        facts = f"GPU UUID: {gpu['uuid']}\nDevice Minor: {gpu['minor']}\n"
        write(host / f"proc/driver/nvidia/gpus/0000:1{index}:00.0/information", facts)
    assert about_rights(repair_node, "was not given", **CDI) == []
    repair_node.machine.fault("1", "hidden")
    (finding,) = about_rights(repair_node, "was not given", **CDI)
    assert f"was not given {repair_node.gpu(1)['uuid']}:" in finding["text"]
    assert "management.nvidia.com/gpu=all" in finding["remedy"]


def test_a_pod_without_the_socket_of_persistenced(repair_node):
    in_pod = {"KUBERNETES_SERVICE_HOST": "127.0.0.1"}
    assert about_rights(repair_node, "nvidia-persistenced", **in_pod) == []
    repair_node.client("nvidia-persistenced")
    (finding,) = about_rights(repair_node, "nvidia-persistenced", **in_pod)
    assert "a reset fails" in finding["text"]
    write(repair_node.machine.folder / "var/run/nvidia-persistenced/socket", "")
    assert about_rights(repair_node, "nvidia-persistenced", **in_pod) == []


def test_a_simulated_machine_is_told_how_to_turn_a_scheduler_on(repair_node):
    done = repair_node.run("doctor", "--json", GPUWARDEN_KUBELET_SOCKET="", GPUWARDEN_SLURM="")
    found = [each for each in json.loads(done.stdout)["findings"] if "not shown" in each["text"]]
    assert [each["remedy"] for each in found] == ["give --kubelet-socket PATH", "give --slurm auto"]
    assert all("simulated machine" in each["text"] for each in found)
