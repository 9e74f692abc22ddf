"""NVIDIA's mock NVML, device plugin and DRA driver, from the paths in E2E_* variables."""

import contextlib
import json
import os
import shutil
import stat
import subprocess
import tempfile
from pathlib import Path

import yaml

from cluster import HOME, NODE, TOOLS
from operator_stack import daemon_set
from plugins import DRA_API, DRIVER
from rigs.agent import TIMEOUT, wait_for

GPUS = 4
MIB = 2**20


class MockDriver:
    """A driver root. Each GPU has values of its own, and a minor that is not its index.

    With `like`, it has the UUIDs and minors of that simulated machine instead.
    """

    def __init__(self, like=None):
        self.root = Path(tempfile.mkdtemp(prefix="driver-", dir=HOME))
        for folder in ("usr/lib64", "usr/bin", "dev"):
            (self.root / folder).mkdir(parents=True)
        config = yaml.safe_load(Path(os.environ["E2E_MOCK_NVML_CONFIG"]).read_text())
        defaults = config["device_defaults"]
        self.gpus = config["devices"] = config["devices"][:GPUS]
        assert len(self.gpus) == GPUS, f"E2E_MOCK_NVML_CONFIG must have {GPUS} GPUs or more"
        for index, gpu in enumerate(self.gpus):
            used = 1024 * MIB * (index + 1)
            free = defaults["memory"]["free_bytes"] - used
            gpu["minor_number"] = (index + 1) % GPUS
            gpu["memory"] = defaults["memory"] | {"used_bytes": used, "free_bytes": free}
            gpu["thermal"] = defaults["thermal"] | {"temperature_gpu_c": 40 + index}
            gpu["power"] = defaults["power"] | {"current_draw_mw": 210_500 + 1000 * index}
            gpu["utilization"] = defaults["utilization"] | {"gpu": 10 * (index + 1)}
        if like:
            self.gpus = config["devices"] = [
                gpu | {"uuid": model["uuid"], "minor_number": model["minor"]}
                for gpu, model in zip(self.gpus, like.describe()["gpus"], strict=False)
            ]
            config["system"]["num_devices"] = len(self.gpus)
        (self.root / "mock.yaml").write_text(yaml.safe_dump(config))
        library = self.root / f"usr/lib64/libnvidia-ml.so.{config['system']['driver_version']}"
        shutil.copy(Path(os.environ["E2E_MOCK_NVML"], "libnvidia-ml.so.1"), library)
        library.with_name("libnvidia-ml.so.1").symlink_to(library.name)
        # The DRA driver insists that these exist. Nothing runs or opens them.
        for program in ("nvidia-smi", "nvidia-cdi-hook"):
            (self.root / "usr/bin" / program).touch(0o755)
        for name in (*range(GPUS), "ctl", "-uvm"):
            os.mknod(self.root / f"dev/nvidia{name}", stat.S_IFCHR, Path(os.devnull).stat().st_rdev)
        self.variables = {
            "LD_LIBRARY_PATH": str(library.parent),
            "MOCK_NVML_CONFIG": str(self.root / "mock.yaml"),
        }


@contextlib.contextmanager
def device_plugin(cluster, driver, *, replicas=1, id_strategy="uuid"):
    config = {"version": "v1"}
    if replicas > 1:
        resource = {"name": "nvidia.com/gpu", "replicas": replicas}
        config["sharing"] = {"timeSlicing": {"resources": [resource]}}
    (path := HOME / "device-plugin.json").write_text(json.dumps(config))
    variables = {
        "CONFIG_FILE": path,
        "DEVICE_DISCOVERY_STRATEGY": "nvml",
        "DEVICE_ID_STRATEGY": id_strategy,
    }

    with _running("E2E_DEVICE_PLUGIN", driver, variables):
        wait_until_offered(cluster, len(driver.gpus) * replicas)
        yield
    wait_until_offered(cluster, 0)


@contextlib.contextmanager
def device_plugin_pod(cluster, stack, driver):
    """Run it under the operator's label. The pod's image has no C library, so it uses the rig's."""
    variables = _variables(driver, {"DEVICE_DISCOVERY_STRATEGY": "nvml"})
    container = {
        "command": ["/bin/busybox", "chroot", "/host", os.environ["E2E_DEVICE_PLUGIN"]],
        "env": [{"name": name, "value": value} for name, value in variables.items()],
        "volumeMounts": [{"name": "host", "mountPath": "/host"}],
    }
    with stack.running([daemon_set("device-plugin", container, {"host": "/"})]):
        wait_until_offered(cluster, len(driver.gpus))
        yield
    wait_until_offered(cluster, 0)


def wait_until_offered(cluster, count):
    cluster.wait_for_node(lambda status: status["allocatable"]["nvidia.com/gpu"] == str(count))


@contextlib.contextmanager
def dra_driver(cluster, driver):
    """Yields the UUIDs that it publishes, by device name."""
    variables = {
        "KUBECONFIG": cluster.kubeconfig("admin"),
        "NODE_NAME": NODE,
        "IMAGE_NAME": "unused",
        "CDI_ROOT": HOME / "cdi",
        "NVIDIA_CDI_HOOK_PATH": driver.root / "usr/bin/nvidia-cdi-hook",
    }

    def published():
        slices = cluster.call("GET", f"{DRA_API}/resourceslices")["items"]
        return {
            device["name"]: device["attributes"]["uuid"]["string"]
            for each in slices
            if each["spec"]["driver"] == DRIVER
            for device in each["spec"].get("devices", ())
        }

    with _running("E2E_DRA_DRIVER", driver, variables) as log:
        yield wait_for(published, log.read_text)


def _variables(driver, more):
    roots = dict.fromkeys(("NVIDIA_DRIVER_ROOT", "DRIVER_ROOT_CTR_PATH"), driver.root)
    return {name: str(value) for name, value in (driver.variables | roots | more).items()}


@contextlib.contextmanager
def _running(variable, driver, more):
    program = Path(os.environ[variable])
    variables = _variables(driver, more)
    log = TOOLS / f"logs/kubernetes/nvidia/{program.name}.log"
    with log.open("a") as output:
        process = subprocess.Popen([program], env=variables, stdout=output, stderr=output)
    try:
        yield log
        assert process.poll() is None, log.read_text()
    finally:
        process.terminate()
        process.wait(TIMEOUT)
