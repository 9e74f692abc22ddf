"""One node with a real etcd, API server, scheduler, kubelet and containerd."""

import hashlib
import io
import json
import os
import secrets
import ssl
import subprocess
import tarfile
import urllib.request
from contextlib import suppress
from pathlib import Path

from rigs.agent import wait_for

NODE = "node1"
IMAGE = "localhost/busybox:e2e"
TOOLS = Path(__file__).parents[3] / ".e2e"
HOME = Path("/run/e2e")
SOCKET = "/var/lib/kubelet/pod-resources/kubelet.sock"

_LOGS = Path(os.environ.get("E2E_LOGS", TOOLS / "logs/kubernetes"))
_ADDRESS = "192.0.2.1"
# Pods reach it at its Service's address and port.
_SERVICE_ADDRESS = "10.96.0.1"
_SERVER = "https://127.0.0.1:443"
_RUNTIME = Path("/run/containerd/containerd.sock")
_CERTIFICATE, _KEY = HOME / "tls.crt", HOME / "tls.key"
_USERS = ("admin", "agent", "nobody", "oncall", "pauser", "staff")
_GATES = "DRADeviceTaints=true"
_CONTROLLERS = (
    *("resourceclaim", "garbage-collector", "daemonset", "endpointslice"),
    *("serviceaccount", "root-ca-certificate-publisher"),
)


def _tar(files, links=()):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), 0o755
            tar.addfile(entry, io.BytesIO(content))
        for name, target in links:
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = tarfile.SYMTYPE, target
            tar.addfile(entry)
    return archive.getvalue()


def busybox():
    return next((TOOLS / "debian").glob("**/bin/busybox"))


def import_image(name, layer, settings):
    config = {
        "architecture": subprocess.check_output(
            ["dpkg", "--print-architecture"], text=True
        ).strip(),
        "os": "linux",
        "config": settings,
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config", "RepoTags": [name], "Layers": ["layer"]}]
    texts = {"config": json.dumps(config), "manifest.json": json.dumps(manifest)}
    subprocess.run(
        ["ctr", "--namespace=k8s.io", "images", "import", "--snapshotter=native", "-"],
        input=_tar({"layer": layer} | {file: text.encode() for file, text in texts.items()}),
        check=True,
        capture_output=True,
    )


def _write(name, text):
    path = HOME / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(text if isinstance(text, str) else json.dumps(text))
    return path


class Cluster:
    """The cluster. All of its users but `admin` begin without rights."""

    def __init__(self):
        self._tokens = {user: secrets.token_hex(16) for user in _USERS}
        self._processes = {}

    def start(self):
        subprocess.run(
            [
                *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=e2e"),
                *("-addext", f"subjectAltName=IP:127.0.0.1,IP:{_ADDRESS},IP:{_SERVICE_ADDRESS}"),
                *("-keyout", _KEY, "-out", _CERTIFICATE),
            ],
            check=True,
            capture_output=True,
        )
        self._start_api_server()
        self._start_containerd()
        self._wait_until(lambda: self.call("GET", "/api/v1/namespaces/default"))
        self._start_kubelet()
        member = {"kubeconfig": self.kubeconfig("admin"), "leader_elect": False, "secure_port": 0}
        member["feature_gates"] = _GATES
        self._spawn("kube-scheduler", **member)
        self._spawn(
            "kube-controller-manager",
            controllers=",".join(f"{each}-controller" for each in _CONTROLLERS),
            root_ca_file=_CERTIFICATE,
            flex_volume_plugin_dir=HOME / "volumes",
            **member,
        )
        self._wait_until(
            lambda: self.call("GET", "/api/v1/namespaces/default/serviceaccounts/default")
        )
        self.wait_for_node(
            lambda status: (
                ("Ready", "True")
                in [(each["type"], each["status"]) for each in status["conditions"]]
            )
        )

    def stop(self):
        for process in self._processes.values():
            process.kill()
            process.wait()

    def restart_kubelet(self):
        self._processes["kubelet"].terminate()
        self._processes.pop("kubelet").wait()
        self._start_kubelet()

    def kubeconfig(self, user):
        cluster = {"server": _SERVER, "certificate-authority": str(_CERTIFICATE)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "e2e",
            "clusters": [{"name": "e2e", "cluster": cluster}],
            "users": [{"name": user, "user": {"token": self._tokens[user]}}],
            "contexts": [{"name": "e2e", "context": {"cluster": "e2e", "user": user}}],
        }
        return _write(f"{user}.kubeconfig", config)

    def call(self, method, path, body=None, timeout=10):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        request = urllib.request.Request(
            _SERVER + path,
            data=body and json.dumps(body).encode(),
            method=method,
            headers={"Authorization": f"Bearer {self._tokens['admin']}", "Content-Type": kind},
        )
        trust = ssl.create_default_context(cafile=_CERTIFICATE)
        with urllib.request.urlopen(request, timeout=timeout, context=trust) as response:
            return json.load(response)

    def grant(self, role, *users):
        """Create a Role or a ClusterRole, and bind the users to it."""
        path = "/apis/rbac.authorization.k8s.io/v1"
        if namespace := role["metadata"].get("namespace"):
            path += f"/namespaces/{namespace}"
        path += f"/{role['kind'].lower()}"
        self.call("POST", f"{path}s", role)
        binding = {
            "metadata": role["metadata"],
            "roleRef": {"kind": role["kind"], "name": role["metadata"]["name"]},
            "subjects": [{"kind": "User", "name": user} for user in users],
        }
        self.call("POST", f"{path}bindings", binding)

    def wait_for_node(self, condition):
        self._wait_until(lambda: condition(self.call("GET", f"/api/v1/nodes/{NODE}")["status"]))

    def _wait_until(self, condition):
        def holds():
            ended = [name for name, each in self._processes.items() if each.poll() is not None]
            assert not ended, f"{ended} ended; see {_LOGS}"
            with suppress(OSError, KeyError):
                return condition()

        wait_for(holds, lambda: f"see {_LOGS}")

    def _spawn(self, program, **flags):
        arguments = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        with (_LOGS / f"{program}.log").open("a") as log:
            self._processes[program] = subprocess.Popen(
                [program, *arguments], stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def _start_api_server(self):
        groups = {"admin": ",system:masters"}
        users = [f"{t},{user},{user}{groups.get(user, '')}\n" for user, t in self._tokens.items()]
        self._spawn("etcd", data_dir=HOME / "etcd")
        self._spawn(
            "kube-apiserver",
            etcd_servers="http://127.0.0.1:2379",
            advertise_address=_ADDRESS,
            secure_port=443,
            tls_cert_file=_CERTIFICATE,
            tls_private_key_file=_KEY,
            token_auth_file=_write("tokens.csv", "".join(users)),
            authorization_mode="RBAC",
            service_cluster_ip_range="10.96.0.0/24",
            service_account_issuer="e2e",
            service_account_key_file=_KEY,
            service_account_signing_key_file=_KEY,
            disable_admission_plugins="TaintNodesByCondition",
            allow_privileged=True,
            feature_gates=_GATES,
            runtime_config="resource.k8s.io/v1alpha3=true",
            # For kubectl's exec and logs.
            kubelet_preferred_address_types="InternalIP",
            kubelet_client_certificate=_CERTIFICATE,
            kubelet_client_key=_KEY,
        )

    def _start_containerd(self):
        # Cgroups are read-only here, which runc puts up with only when it is told it is rootless.
        runc = _write("runc", '#!/bin/sh\nexec runc --rootless=true "$@"\n')
        runc.chmod(0o755)
        # Pods use the host's network, but the node is not ready without some network's name.
        cni = _write(
            "cni/lo.conf", {"cniVersion": "0.3.1", "name": "lo", "type": "loopback"}
        ).parent
        config = f"""
            version = 2
            disabled_plugins = ["io.containerd.internal.v1.opt"]
            [plugins."io.containerd.grpc.v1.cri"]
            sandbox_image = "{IMAGE}"
            disable_apparmor = true
            disable_cgroup = true
            restrict_oom_score_adj = true
            cni.bin_dir = "{cni}"
            cni.conf_dir = "{cni}"
            containerd.snapshotter = "native"
            containerd.runtimes.runc.runtime_type = "io.containerd.runc.v2"
            containerd.runtimes.runc.options.BinaryName = "{runc}"
        """
        self._spawn("containerd", config=_write("containerd.toml", config))
        self._wait_until(_RUNTIME.exists)
        # It serves as the pause image too.
        layer = _tar({"bin/busybox": busybox().read_bytes()}, [("bin/sleep", "busybox")])
        import_image(IMAGE, layer, {"Cmd": ["/bin/sleep", "86400"]})

    def _start_kubelet(self):
        config = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "containerRuntimeEndpoint": f"unix://{_RUNTIME}",
            "nodeStatusUpdateFrequency": "1s",
            "tlsCertFile": str(_CERTIFICATE),
            "tlsPrivateKeyFile": str(_KEY),
            "authentication": {
                "webhook": {"enabled": False},
                "x509": {"clientCAFile": str(_CERTIFICATE)},
            },
            "authorization": {"mode": "AlwaysAllow"},
            # The rest keeps it from managing a machine that is not its own.
            "featureGates": {"KubeletInUserNamespace": True},
            "cgroupDriver": "cgroupfs",
            "cgroupsPerQOS": False,
            "enforceNodeAllocatable": [],
            "failCgroupV1": False,
            "failSwapOn": False,
            "oomScoreAdj": 0,
            "makeIPTablesUtilChains": False,
            "resolvConf": "",
            "evictionHard": {"memory.available": "0%"},
            "imageGCHighThresholdPercent": 100,
            "localStorageCapacityIsolation": False,
            "volumePluginDir": str(HOME / "volumes"),
        }
        self._spawn(
            "kubelet",
            config=_write("kubelet.json", config),
            kubeconfig=self.kubeconfig("admin"),
            node_ip=_ADDRESS,
        )
