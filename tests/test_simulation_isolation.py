"""A simulated machine does not look at the host unasked."""

import shutil

import pytest

from gpuwarden.agent.settings import load_settings
from rigs.settings import kubernetes_of, plugin_of, slurm_of

SIMULATED = {"GPUWARDEN_SIM": "/made/up", "KUBECONFIG": "/made/up/kubeconfig"}


def test_a_simulated_reset_does_not_see_the_hosts_driver_clients(repair_node):
    minor = repair_node.gpu()["minor"]
    program = repair_node.folder / "gpu-kubelet-plugin"
    program.symlink_to(shutil.which("sleep"))
    # The folder may lie below /dev, where only a relative path still reaches it.
    script = f"cd {program.parent} && mount -t tmpfs none /dev && exec 3>/dev/nvidia{minor}"
    script += f" && echo && exec ./{program.name} 120"
    client = repair_node.begin(
        "-c", script, command=("unshare", "-rm", "sh"), FEATURE_GATES="DynamicMIG=true"
    )
    assert client.stdout.readline() == "\n"
    repair_node.hook(program.name, client)
    done = repair_node.run("reset", 0, "--yes")
    assert (done.returncode, repair_node.hook_calls, client.poll()) == (0, [], None), done.stdout
    assert program.name not in repair_node.run("doctor").stdout


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, set()),
        ({"kubelet-socket": "/made/up/socket"}, {"kubelet"}),
        ({"device-plugin": "true"}, {"kubelet"}),
        ({"pod-metadata": "true"}, {"kubelet", "api"}),
        ({"kubeconfig": __file__}, {"kubelet", "api"}),
        ({"slurm": "auto"}, {"slurm"}),
        ({"gres-map": "0"}, {"slurm"}),
    ],
)
def test_a_scheduler_is_used_only_if_an_option_names_it(flags, expected):
    settings = load_settings(flags, SIMULATED)
    kubernetes = kubernetes_of(settings)
    used = {"kubelet": kubernetes.socket, "api": kubernetes.has_api, "slurm": slurm_of(settings)}
    assert {name for name, each in used.items() if each} == expected


def test_real_gpus_still_find_their_schedulers():
    settings = load_settings({}, {"KUBECONFIG": "/made/up/kubeconfig"})
    assert all(
        (kubernetes_of(settings).socket, kubernetes_of(settings).has_api, slurm_of(settings))
    )


def test_the_hosts_driver_files_are_not_a_simulated_machines(tmp_path):
    settings = load_settings({"device-plugin": "true"}, SIMULATED)
    for root in (settings.driver_root, plugin_of(settings).host_root):
        assert not (root / "proc").exists()
    assert load_settings({"host-root": str(tmp_path)}, SIMULATED).driver_root == tmp_path
