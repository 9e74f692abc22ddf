"""The chart's pod and the image, on a real kubelet."""

import base64
import json
import re
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pytest
import yaml

import image
from chart import (
    EVERY_FEATURE,
    NAME,
    NAMESPACE,
    PORT,
    RELEASED_VALUES,
    Release,
    chart_with_defaults,
    one,
    prepare,
    render,
    variables,
)
from cluster import HOME, NODE
from fencing import is_tainted, places
from gpuwarden.sim.machine import Machine
from gpuwarden.sim.state import Store
from plugins import DRA_API
from rigs.agent import wait_for
from rigs.certificates import hashed
from rigs.health import issues
from rigs.prometheus import Prometheus
from scraping import scrape_config

OWNER, UP = "gpuwarden_owner_info", "gpuwarden_source_up"
ON = {"enabled": True}
DAEMONS = ("nvidia-persistenced", "nvidia-fabricmanager")
SYS_ADMIN = 1 << 21
TOKEN = "/var/run/secrets/kubernetes.io/serviceaccount/token"


@pytest.fixture(scope="module")
def prepared(cluster):
    prepare(cluster)


@pytest.fixture
def release(cluster, prepared):
    release = Release(cluster)
    yield release
    log = release.log
    release.uninstall()
    shutil.rmtree("/var/lib/gpuwarden", ignore_errors=True)
    assert "Traceback" not in log


@pytest.fixture
def own_machine():
    machine = Machine(HOME / "helm-machine")
    machine.create("h100*2", dcgm=True)
    yield machine
    shutil.rmtree(machine.folder)


@pytest.fixture
def unprivileged_machine(machine):
    """Make the simulator refuse privileged calls, since it cannot see capabilities."""

    def allow(is_allowed):
        with Store(machine.folder).changing(time.monotonic) as state:
            state.privileged = is_allowed

    allow(False)
    yield machine
    allow(True)


def reads_gpus(scrape):
    return scrape.value(UP, source="nvml")


def findings(release):
    done = release.execute("gpuwarden", "doctor", "--json", check=False)
    assert "Traceback" not in done.stderr
    found = json.loads(done.stdout)["findings"]
    assert done.returncode == any(each["level"] == "problem" for each in found)
    return found


def problems(release):
    return [each for each in findings(release) if each["level"] == "problem"]


def doubted_rights(release):
    """Return doctor's findings about rights, including the notes about unused ones."""
    doubts = ("the agent has no right to", "the agent's rights could not be checked")
    return [each["text"] for each in findings(release) if each["text"].startswith(doubts)]


def capabilities(release):
    status = release.execute("cat", "/proc/1/status").stdout
    return int(re.search(r"^CapEff:\t(\w+)$", status, re.MULTILINE)[1], 16)


def test_by_default_it_has_no_privilege_and_a_health_issue_outlives_its_pod(release, own_machine):
    release.install(own_machine)
    release.until(lambda scrape: reads_gpus(scrape) and scrape.value(UP, source="kubelet"))
    first = release.ready()
    look = f"cat /proc/1/status; touch /opt/x; cat {TOKEN}"
    seen = release.execute("sh", "-c", look, check=False)
    assert "CapBnd:\t0000000000000000" in seen.stdout
    assert "NoNewPrivs:\t1" in seen.stdout
    assert "/opt/x': Read-only file system" in seen.stderr
    assert "token: No such file" in seen.stderr
    assert problems(release) == []

    own_machine.fault("1", "xid=119")
    before = issues(release.until(issues))
    release.replace_pod()
    assert release.ready()["containerID"] != first["containerID"]
    assert issues(release.until(reads_gpus)) == before
    release.execute("gpuwarden", "health", "clear", "1")
    release.until(lambda scrape: reads_gpus(scrape) and not issues(scrape))


def test_a_pod_without_privilege_keeps_a_quarantine_and_comes_back_through_it(
    cluster, release, own_machine
):
    release.install(own_machine, quarantine=ON, tolerations=[])
    release.until(reads_gpus)
    release.ready()
    assert (capabilities(release), problems(release)) == (0, [])
    own_machine.fault("1", "xid=64")
    wait_for(lambda: is_tainted(cluster), lambda: release.log)
    release.replace_pod()
    release.ready()
    assert (is_tainted(cluster), places(cluster)) == (True, [NODE])
    release.execute("gpuwarden", "health", "clear", "1")
    wait_for(lambda: not (is_tainted(cluster) or places(cluster)), lambda: release.log)


def test_a_released_charts_values_upgrade_and_what_is_turned_off_cleans_up(
    cluster, release, own_machine, tmp_path
):
    def may(verb, resource):
        user = f"--as=system:serviceaccount:{NAMESPACE}:{NAME}"
        return release.kubectl("auth", "can-i", verb, resource, user, check=False).returncode == 0

    released = chart_with_defaults(RELEASED_VALUES[0], tmp_path)
    release.install(own_machine, released, repair=ON | {"auto": True}, nodeEvents=ON)
    release.change("quarantine.enabled=true,quarantine.limit=3,admissionPolicy.enabled=true")
    release.kubectl("rollout", "status", "daemonset", NAME)
    own_machine.fault("1", "xid=64")
    wait_for(lambda: is_tainted(cluster) and places(cluster), lambda: release.log)

    notes = release.change("repair.enabled=false,quarantine.enabled=false")
    assert "no effect now: quarantine.limit needs" in notes
    assert "keep their rights for --quarantine, --auto-reset," in notes
    wait_for(lambda: not (is_tainted(cluster) or places(cluster)), lambda: release.log)
    assert may("patch", "nodes")
    release.change()
    wait_for(lambda: not (may("patch", "nodes") or may("create", "leases")))

    release.change("repair.enabled=true")
    given = variables(release.get("daemonsets"))
    assert (given["GPUWARDEN_AUTO_RESET"], given["GPUWARDEN_QUARANTINE_LIMIT"]) == ("on", "3")


def probe_every_second(release):
    period = {
        "op": "replace",
        "path": "/spec/template/spec/containers/0/livenessProbe/periodSeconds",
    }
    release.kubectl(
        "patch", "daemonset", NAME, "--type=json", "-p", json.dumps([period | {"value": 1}])
    )
    release.kubectl("rollout", "status", "daemonset", NAME)


def test_the_liveness_probe_restarts_a_container_that_has_lost_a_device_file(release, own_machine):
    release.install(own_machine)
    probe_every_second(release)
    assert release.ready()["restartCount"] == 0
    release.until(lambda scrape: scrape.up(0) and scrape.up(1))
    # The pod has no capability, so this stands in for a device cgroup that denies the file.
    (own_machine.folder / f"dev/nvidia{own_machine.describe()['gpus'][0]['minor']}").chmod(0)
    release.wait_for_container(lambda status: status["restartCount"] == 1)
    messages = [each.get("message", "") for each in release.get("events")]
    assert any("failed liveness probe" in each for each in messages)


def test_behind_a_password_the_probe_still_notices_a_lost_device_file(release, own_machine):
    (device := HOME / "nvidiactl").touch()
    users = {"basic_auth_users": {"user": hashed("word")}}
    secret = f"--from-literal=web-config.yaml={json.dumps(users)}"
    release.kubectl("create", "secret", "generic", "locked", secret)
    release.install(
        own_machine,
        webConfig={"secretName": "locked"},
        extraVolumes=[{"name": "control", "hostPath": {"path": str(device)}}],
        extraVolumeMounts=[{"name": "control", "mountPath": "/dev/nvidiactl"}],
    )
    probe_every_second(release)
    assert release.ready()["restartCount"] == 0
    device.chmod(0)
    release.wait_for_container(lambda status: status["restartCount"] == 1)
    messages = [each.get("message", "") for each in release.get("events")]
    assert any("lost its right to open /dev/nvidiactl" in each for each in messages)


def test_by_default_it_names_a_whole_gpus_dra_pod_and_says_what_a_dynamic_slice_needs(
    release, unprivileged_machine, dra, pods
):
    pods.create("whole", claim="whole")
    pods.create("sliced", claim="named")
    release.install(unprivileged_machine)
    scrape = release.until(
        lambda found: (
            found.find(OWNER) and found.value("gpuwarden_unresolved_claims", reason="no_placement")
        )
    )
    assert [(each.labels["pod"], each.labels["gpu"]) for each in scrape.find(OWNER)] == [
        ("whole", "2")
    ]
    release.wait_for_container(lambda status: "running" in status["state"])
    assert release.pods()[0]["spec"]["serviceAccountName"] == NAME
    assert capabilities(release) == 0
    (problem,) = problems(release)
    assert "no_placement" in problem["text"]
    assert "placements.enabled" in json.dumps(problem)


def test_its_service_account_names_dra_pods_and_they_survive_the_service_monitor(
    release, machine, dra, pods, tmp_path
):
    pods.create("by-name", claim="named", labels={"team": "a"})
    pods.create("by-slice", claim="published")
    pods.create("by-status", claim="reported")
    release.install(
        machine,
        placements=ON,
        dra=ON,
        podMetadata=ON | {"labels": ["team"]},
        serviceMonitor=ON | {"interval": "1s"},
        prometheusRule=ON,
    )
    named = pods.running("by-name")
    machine.load(f"0:{dra.slice_for(named)['start']}", 0.6)
    scrape = release.until(lambda found: len(found.find(OWNER)) == 3 and found.find(label_team="a"))
    assert scrape.value(OWNER, pod_uid=named["metadata"]["uid"], gi=dra.slice_for(named)["gi"])
    # Only the API server can tell these two.
    for pod, start in (("by-slice", 0), ("by-status", 1)):
        assert scrape.value(OWNER, pod=pod, gpu=1, gi=dra.slice_at(1, start)["gi"]) == 1
    release.ready()
    assert release.pods()[0]["spec"]["serviceAccountName"] == NAME
    assert capabilities(release) == SYS_ADMIN
    assert "default/by-name" in release.execute("gpuwarden", "status").stdout

    (monitor,), (rule,) = release.get("servicemonitors"), release.get("prometheusrules")
    (tmp_path / "rules.json").write_text(json.dumps(rule["spec"]))
    wait_for(lambda: any(each["endpoints"] for each in release.get("endpointslices")))
    config = {
        "global": {"evaluation_interval": "1s"},
        "rule_files": [str(tmp_path / "rules.json")],
        "scrape_configs": [scrape_config(monitor, release)],
    }
    with Prometheus(tmp_path / "prometheus", config=config) as prometheus:

        def labels(query, *names):
            found = prometheus.query(query)
            return {tuple(each["metric"].get(name) for name in names) for each in found}

        busy = 'abs(gpuwarden:owner:activity_ratio{owner="default/by-name"} - 0.6) < 0.05'
        wait_for(lambda: prometheus.query(busy), lambda: prometheus.query("up"))
        owners = {("default", pod, "main") for pod in ("by-name", "by-slice", "by-status")}
        assert labels(OWNER, "namespace", "pod", "container") == owners
        assert labels("gpuwarden:owner:gpus", "namespace", "pod") == {each[:2] for each in owners}
        scraped = f'{{job="{NAME}", __name__!~"{OWNER}|gpuwarden_usage_.*"}}'
        assert labels(scraped, "instance", "namespace", "pod", "container") == {
            (NODE, None, None, None)
        }


def test_a_missing_right_is_a_finding_of_the_doctor(release, own_machine):
    repair = ON | {"evict": True, "auto": True, "autoEvict": True}
    values = {"podMetadata": ON, "nodeEvents": ON, "repair": repair}
    release.install(own_machine, **values, rbac={"create": False})
    release.until(lambda scrape: reads_gpus(scrape) and scrape.value(UP, source="pods") == 0)
    before = release.ready()
    *rights, watch = found = problems(release)
    assert "grant list and watch on pods" in watch["remedy"]
    assert {each["text"]: each["remedy"] for each in rights} == {
        "the agent has no right to evict pods for a reset": "grant create on pods/eviction",
        "the agent has no right to fence the node": ("grant get on nodes and patch on nodes"),
        "the agent has no right to write events": "grant create on events in default",
    }

    bundle = release.execute("gpuwarden", "doctor", "--bundle", "-", check=False).stdout
    assert [each for each in json.loads(bundle)["findings"] if each in found] == found
    token = release.execute("cat", TOKEN).stdout
    assert token.count(".") == 2
    assert token not in bundle

    release.install(own_machine, **values)
    wait_for(lambda: not doubted_rights(release), lambda: doubted_rights(release))
    after = release.ready()
    assert (after["containerID"], after["restartCount"]) == (before["containerID"], 0)


def test_with_every_feature_it_hands_out_and_repairs_gpus(cluster, release, own_machine, pods):
    # A DRA driver that manages MIG would forbid the reset.
    cluster.call("DELETE", f"{DRA_API}/resourceslices")
    values = EVERY_FEATURE | {"repair": EVERY_FEATURE["repair"] | {"requests": True}}
    release.install(own_machine, **values, settings={"devices": "g:0"})
    release.until(lambda scrape: scrape.value(UP, source="device_plugin"))
    pods.create("victim", resource="nvidia.com/gpu")
    uid = pods.running("victim")["metadata"]["uid"]
    release.until(lambda scrape: scrape.find(OWNER, pod_uid=uid))
    own_machine.fault("0", "xid=119")
    cluster.wait_for_node(lambda status: "Xid119" in [c["reason"] for c in status["conditions"]])

    events = f"/api/v1/namespaces/default/events?fieldSelector=involvedObject.uid%3D{uid}"
    wait_for(lambda: "XIDError" in json.dumps(cluster.call("GET", events)), lambda: release.log)

    release.execute("gpuwarden", "reset", "0", "--yes", "--evict")
    assert [gpu["resets"] for gpu in own_machine.describe()["gpus"]] == [1, 0]
    request = {"apiVersion": "gpuwarden.io/v1", "kind": "GpuRepair", "metadata": {"name": "again"}}
    request["spec"] = {"nodeName": NODE, "action": "Reset", "gpus": ["0"]}
    release.kubectl("create", "--filename=-", text=json.dumps(request))
    release.kubectl("wait", "gpurepair/again", "--for=jsonpath={.status.phase}=Succeeded")
    release.kubectl("delete", "gpurepair/again")
    assert own_machine.describe()["gpus"][0]["resets"] == 2
    release.until(
        lambda scrape: (
            not scrape.find(OWNER)
            and not issues(scrape)
            and {"node_events", "node_condition", "node_summary", "pods"}
            <= {each.labels["source"] for each in scrape.find(UP)}
            and all(each.value for each in scrape.find(UP))
        )
    )
    assert release.execute("/etc/gpuwarden/hooks/nv-hostengine", "stop").stdout == "stop\n"

    assert "denied request" not in release.log
    cluster.call("POST", "/api/v1/nodes", {"metadata": {"name": "other"}})
    token = f"--token={release.execute('cat', TOKEN).stdout}"
    refused = release.kubectl(
        token, "taint", "node", "other", "gpuwarden/fenced:NoSchedule", check=False
    )
    cluster.call("DELETE", "/api/v1/nodes/other")
    assert "the agent may change only its own node" in refused.stderr

    assert doubted_rights(release) == []
    release.change("nodeEvents.pods=false")  # whose right covers the node's events too
    binding = f"namespaces/default/rolebindings/{NAME}.{NAMESPACE}"
    cluster.call("DELETE", f"/apis/rbac.authorization.k8s.io/v1/{binding}")
    assert wait_for(lambda: doubted_rights(release)) == ["the agent has no right to write events"]


@pytest.mark.parametrize(
    ("source", "name"),
    [("runtime", NAME), ("operator", "1gpu"), ("gke", "gpu.prod"), ("root", "1." + "x" * 51)],
)
def test_the_api_server_accepts_every_feature_source_and_kind_of_name(
    cluster, prepared, source, name
):
    values = EVERY_FEATURE | {
        "driver": {"source": source},
        "devicePlugin": ON | {"mps": True},
        "webConfig": {"secretName": "web", "probes": "HTTPS"},
        "counters": "DCGM_FI_DEV_GPU_TEMP, gauge, Hot.\n",
    }
    if source == "runtime":  # SYS_ADMIN is checked only in a container that is not privileged
        values |= {"repair": {}, "kernelLog": {}}
    objects = render(release=name, **values)
    # A pod meets admission that its DaemonSet does not.
    pod = one(objects, "DaemonSet")["spec"]["template"] | {"apiVersion": "v1", "kind": "Pod"}
    pod["metadata"] = {"name": "trial", "namespace": NAMESPACE}
    pod["spec"] = pod["spec"] | {"serviceAccountName": "default"}
    access = f"--kubeconfig={cluster.kubeconfig('admin')}"
    done = subprocess.run(
        ["kubectl", access, "create", "--dry-run=server", "--warnings-as-errors", "--filename=-"],
        input=yaml.dump_all([*objects, pod], Dumper=yaml.CSafeDumper),
        capture_output=True,
        text=True,
    )
    assert (done.stderr, done.stdout.count("created")) == ("", len(objects) + 1)


def test_under_the_operator_it_waits_for_the_toolkit_and_leaves_for_an_upgrade(
    release, own_machine
):
    """With a password too, which the kubelet's probes do not have."""
    label = "nvidia.com/gpu.deploy.dcgm-exporter"
    release.label_node(label, "true")
    users = {"basic_auth_users": {"user": hashed("word")}}
    secret = f"--from-literal=web-config.yaml={json.dumps(users)}"
    release.kubectl("create", "secret", "generic", "web", secret)
    release.install(
        own_machine,
        driver={"source": "operator"},
        webConfig={"secretName": "web"},
        counters="DCGM_FI_DEV_GPU_TEMP, gauge, As {{ it }} is.\n",
    )
    release.wait_for_container(lambda status: "running" in status["state"], "initContainerStatuses")
    assert release.pods()[0]["status"]["phase"] == "Pending"

    Path("/run/nvidia/validations/toolkit-ready").touch()
    assert release.ready()["restartCount"] == 0
    password = f"Basic {base64.b64encode(b'user:word').decode()}"
    scrape = release.until(reads_gpus, Authorization=password)
    assert "# HELP DCGM_FI_DEV_GPU_TEMP As {{ it }} is." in scrape.text
    ask = f"import urllib.request as r; r.urlopen('http://127.0.0.1:{PORT}/health')"
    assert "401" in release.execute("python", "-c", ask, check=False).stderr

    release.label_node(label, "paused-for-driver-upgrade")
    wait_for(lambda: not release.pods())


def assert_the_pod_reaches(release, folder):
    """Listens in the daemon's `folder`, and connects from where NVML would."""
    folder.mkdir(parents=True, exist_ok=True)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(folder / "socket"))
        listener.listen()
        path = f"/var/run/{folder.name}/socket"
        release.execute("python", "-c", f"from socket import *; socket(AF_UNIX).connect({path!r})")


def test_it_outwaits_a_missing_driver_and_finds_one_that_is_mounted_later(release):
    release.install(driver={"source": "root"}, dra=ON)
    release.until(lambda scrape: reads_gpus(scrape) == 0)
    before = release.wait_for_container(lambda status: status["started"])
    assert not before["ready"]
    assert any("libnvidia-ml.so.1" in each["text"] for each in problems(release))
    assert release.execute("cat", TOKEN).stdout  # it lies below /run too
    load = ("python", "-c", "import ctypes; ctypes.CDLL('libnvidia-ml.so.1')")
    assert "cannot open shared object" in release.execute(*load, check=False).stderr

    root = Path("/run/nvidia/driver")
    root.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "driver", root], check=True)
    try:
        for folder in ("lib64", "lib/x86_64-linux-gnu", "lib/x86_64-linux-gnu/nvidia/current"):
            library = root / "usr" / folder / "libnvidia-ml.so.1"
            library.parent.mkdir(parents=True)
            # Any library will do to be found. The C library beside it must not be.
            shutil.copy(next(Path("/usr/lib").glob("*/libdl.so.2")), library)
            library.with_name("libc.so.6").write_text("another distribution's")
            release.execute(*load)
            # As on Debian, a link that leads nowhere in the pod.
            library.unlink()
            library.symlink_to("/etc/alternatives/nvml")
        for daemon in DAEMONS * 2:  # each starts, and then starts again in a new folder
            shutil.rmtree(root / "run" / daemon, ignore_errors=True)
            assert_the_pod_reaches(release, root / "run" / daemon)
    finally:
        subprocess.run(["umount", "--lazy", root], check=True)
    after = release.wait_for_container(lambda status: status["started"])
    assert (after["containerID"], after["restartCount"]) == (before["containerID"], 0)


def test_the_image_stands_in_for_dcgm_exporters(cluster, release, machine):
    """As the GPU Operator starts it: no command, and a counters file that is not there."""
    variables = {
        "DCGM_EXPORTER_LISTEN": f":{PORT}",
        "DCGM_EXPORTER_KUBERNETES": "true",
        "DCGM_EXPORTER_COLLECTORS": "/etc/dcgm-exporter/dcp-metrics-included.csv",
        "NODE_NAME": NODE,
        "GPUWARDEN_SIM": str(machine.folder),
    }
    folders = {"kubelet": "/var/lib/kubelet/pod-resources", "sim": str(machine.folder)}
    container = {
        "name": "exporter",
        "image": f"{image.REPOSITORY}:{image.TAG}",
        "args": ["-c", "300"],
        "env": [{"name": name, "value": value} for name, value in variables.items()],
        "volumeMounts": [{"name": name, "mountPath": path} for name, path in folders.items()],
    }
    spec = {"hostNetwork": True, "automountServiceAccountToken": False, "containers": [container]}
    spec["volumes"] = [{"name": name, "hostPath": {"path": path}} for name, path in folders.items()]
    body = {"metadata": {"name": "exporter"}, "spec": spec}
    cluster.call("POST", f"/api/v1/namespaces/{NAMESPACE}/pods", body)
    scrape = release.until(lambda found: reads_gpus(found) and found.value(UP, source="kubelet"))
    # The lower-case label is served only under dcgm-exporter's name.
    assert len(scrape.find("DCGM_FI_DEV_GPU_TEMP", gpu=3, Hostname=NODE, hostname=NODE)) == 1
