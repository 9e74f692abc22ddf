"""Whether Slurm is here, what it calls the node, and Slurm inside Kubernetes."""

import pytest

from gpuwarden.host.processes import parse_cgroup
from rigs.scheduled import owners, plugin, uid_of, unresolved
from rigs.slurm import V2, Traces, allocated, jobs, record

CONTAINER = "c" * 64
POD = f"kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{uid_of('worker-0').replace('-', '_')}.slice/cri-containerd-{CONTAINER}.scope"  # noqa: E501
NESTED = [
    f"{POD}/{V2}",
    f"freezer/kubepods/burstable/pod{uid_of('worker-0')}/{CONTAINER}/slurm/uid_0/job_{{}}",
]


def names(scrape):
    return {each.labels["node_name"] for each in scrape.samples}


@pytest.mark.parametrize(
    ("text", "job"),
    [
        ("3:cpu:/\n5:devices:/slurm_gpu1/uid_5002/job_2/step_0/task_0", "2"),
        ("0::/../../hpc.slice/n1_slurmstepd.scope/job_7/step_batch/user/task_0", "7"),
        ("0::/system.slice/slurmstepd.scope/sA5HMANP2WPP00/step_0/user", "sA5HMANP2WPP00"),
        ("0::/system.slice/slurmstepd.scope/job_7/step_0/user/slurmstepd.scope/job_8", "7"),
        ("0::/user.slice/user-5.slice/user@5.service/app.slice/slurmstepd.scope/job_8", ""),
        ("0::/system.slice/slurmstepd.scope/system", ""),
        ("0::/system.slice/job_7", ""),
    ],
)
def test_the_job_of_a_cgroup(text, job):
    assert parse_cgroup(text).job == job


@pytest.mark.parametrize("sign", ["daemon", "job"])
def test_slurm_is_found_later_and_its_files_and_programs_mean_nothing(hpc, sign):
    hpc.environ = {"PATH": f"{hpc.slurm.programs}:/usr/bin:/bin"}
    hpc.slurm.slurmd(uid=5001)
    hpc.slurm.start(9, layout="user.slice/slurmstepd.scope/job_{}")
    hpc.start(slurm_bin=None)
    scrape = hpc.cycle()
    assert (scrape.find(source="slurm"), allocated(scrape)) == ([], [None] * 4)
    assert not (hpc.slurm.programs / "calls").exists()
    if sign == "daemon":
        hpc.slurm.slurmd(pid=51)
    else:
        hpc.slurm.start(1, record(1, ""))
    scrape = hpc.cycle()
    assert (scrape.value("gpuwarden_source_up", source="slurm"), allocated(scrape)) == (1, [0] * 4)


def test_a_reset_finds_a_slurmd_that_has_only_just_started(repair_node):
    slurm = Traces(repair_node.folder / "host", repair_node.folder / "bin")
    slurm.gres("Name=gpu File=/dev/nvidia[0-1]", "gpu:2")
    path = f"{slurm.programs}:/usr/bin:/bin"
    repair_node.serve(
        "--host-root", slurm.root, "--node-name", "gpu1", GPUWARDEN_SLURM="auto", PATH=path
    )
    assert repair_node.run("reset", 0, "--dry-run").returncode == 0
    assert slurm.calls == []
    slurm.slurmd()
    slurm.controller("down")
    refused = repair_node.run("reset", 0, "--dry-run")
    assert (refused.returncode, "Unable to contact slurm" in refused.stderr) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "node_line", "flag", "expected"),
    [
        ((), "NodeName=n[1-2] NodeHostname=host[1-2]", None, "n2"),
        ((), "NodeName=host[1-2]", None, "host2"),
        ((), "NodeName=host2.example.org", None, "host2.example.org"),
        (("-Z",), "", None, "host2"),
        (("-DNn7",), "NodeName=host2", None, "n7"),
        (("-d", "-N", "-N", "n7"), "", None, "n7"),
        (("-N", "n7"), "", "mine", "mine"),
    ],
)
def test_every_series_has_slurms_name_for_the_node(hpc, arguments, node_line, flag, expected):
    hpc.environ = {"NODE_NAME": "host2.example.org"}
    hpc.slurm.conf("slurm.conf", node_line)
    hpc.slurm.slurmd(*arguments)
    hpc.start(node_name=flag)
    assert names(hpc.cycle()) == {expected}


def test_the_file_that_slurmd_was_given_is_found_below_the_hosts_root(hpc):
    hpc.slurm.slurmd("-f", "/opt/made-up-site/slurm.conf")
    hpc.slurm.conf("../../opt/made-up-site/slurm.conf", "PrologFlags=Contain")
    hpc.slurm.conf("../../opt/made-up-site/gres.conf", f"Name=gpu File={hpc.file(3)}")
    hpc.slurm.start(1, record(1, "gpu:1(IDX:0)"))
    hpc.start()
    assert jobs(hpc.cycle()) == [("1", "3")]


def test_the_files_of_a_configless_slurmd_win(hpc):
    hpc.slurm.slurmd("--conf-server", "ctl", "-Z", "--conf", "Gres=gpu:1 Feature=x")
    hpc.slurm.conf("../../run/slurm/conf/slurm.conf", "PrologFlags=Alloc,Contain")
    hpc.slurm.conf("../../run/slurm/conf/gres.conf", "Name=gpu File=/dev/nvidia[0-3]")
    hpc.start()
    assert allocated(hpc.cycle()) == [0 if hpc.gpu(i)["minor"] == 0 else None for i in range(4)]


@pytest.fixture
def soperator(hpc):
    """The pod worker-0 holds GPUs 1 and 3, and runs slurmd."""
    hpc.has_kubelet = True
    hpc.give("worker-0", plugin(hpc.gpu(1)["uuid"], hpc.gpu(3)["uuid"]))
    hpc.slurm.slurmd("-N", "forged", cgroup=POD)
    hpc.slurm.conf("slurm.conf", "NodeName=worker-[0-9] Gres=gpu:2")
    hpc.slurm.conf("gres.conf", "AutoDetect=nvidia")
    hpc.environ = {"NODE_NAME": "k8s-node"}
    hpc.first, hpc.second = (str(i) for i in sorted((1, 3), key=lambda i: hpc.gpu(i)["minor"]))
    return hpc


@pytest.mark.parametrize("layout", NESTED)
def test_a_job_in_a_pod_has_both_owners_and_is_not_sharing(soperator, layout):
    parts = {"worker-0": "gpu:1(IDX:1)", "worker-1": "gpu:1(IDX:0)"}
    soperator.slurm.start(5, record(5, parts), layout)
    soperator.use(5, soperator.second, 0.9, pid=500)
    soperator.start(node_name=None, owner_labels=True)
    scrape = soperator.cycle()
    assert jobs(scrape) == [("5", soperator.second)]
    assert owners(scrape) == [("worker-0", "1", ""), ("worker-0", "3", "")]
    assert scrape.find("gpuwarden_owner_share_ratio") == scrape.find(source="process") == []
    assert (allocated(scrape), names(scrape)) == ([0, 1, 0, 1], {"k8s-node"})
    labels = scrape.one("DCGM_FI_DEV_GPU_TEMP", gpu=soperator.second).labels
    assert (labels["pod"], labels["hpc_job"]) == ("worker-0", "5")


def test_the_node_is_named_after_the_holding_pod(soperator):
    soperator.start(node_name=None, node_name_from_pod=True)
    assert names(soperator.cycle()) == {"worker-0"}
    soperator.give("worker-1", plugin(soperator.gpu(0)["uuid"]))
    scrape = soperator.cycle()
    by_gpu = [{each.labels["node_name"] for each in scrape.find(gpu=gpu)} for gpu in range(4)]
    assert by_gpu == [{"worker-1"}, {"worker-0"}, {"k8s-node"}, {"worker-0"}]


@pytest.mark.parametrize("doubt", ["outage", "other name", "namesake"])
def test_autodetect_in_an_unknown_pod_does_not_number_the_hosts_gpus(soperator, doubt):
    soperator.slurm.conf("slurm.conf", "")  # a dynamic node, whose GPUs it does not count
    node = "renamed" if doubt == "other name" else "worker-0"
    soperator.slurm.start(5, record(5, {node: "gpu:1(IDX:1)"}), NESTED[0])
    soperator.kubelet_up = doubt != "outage"
    if doubt == "namesake":
        soperator.give("other/worker-0", plugin(soperator.gpu(0)["uuid"]))
    soperator.start()
    scrape = soperator.cycle()
    assert (jobs(scrape), unresolved(scrape)) == ([], {"no_map": 1})


def test_an_agent_that_cannot_see_the_jobs_reports_nothing_free(hpc):
    hpc.slurm.slurmd()
    hpc.slurm.start(5)
    hpc.use(5, 3, 0.9, pid=500)
    (hpc.host_root / "sys").rename(hpc.host_root / "hidden")
    hpc.start()
    scrape = hpc.cycle()
    assert (allocated(scrape), jobs(scrape, "process")) == ([None] * 4, [("5", "3")])


def test_two_slurm_nodes_on_one_host(soperator):
    soperator.give("worker-1", plugin(soperator.gpu(0)["uuid"], soperator.gpu(2)["uuid"]))
    soperator.slurm.start(5, record(5, {"worker-[0-1]": "gpu:1(IDX:0)"}), NESTED[0])
    soperator.start()
    other = min("02", key=lambda gpu: soperator.gpu(int(gpu))["minor"])
    assert jobs(soperator.cycle()) == sorted([("5", soperator.first), ("5", other)])


@pytest.mark.parametrize("sees_cgroups", [True, False])
def test_without_scontrol_and_gres_conf_use_remains(soperator, sees_cgroups):
    for path in (soperator.slurm.programs / "scontrol", *soperator.host_root.glob("etc/slurm/*")):
        path.unlink()
    soperator.slurm.start(5, layout=NESTED[0])
    soperator.use(5, 3, 0.9, pid=500)
    if not sees_cgroups:
        (soperator.host_root / "sys").rename(soperator.host_root / "hidden")
    soperator.start()
    scrape = soperator.cycle()
    assert (jobs(scrape), jobs(scrape, "process")) == ([], [("5", "3")])
    assert allocated(scrape) == [0, 1, 0, 1]
    assert scrape.value("gpuwarden_source_up", source="slurm") == 0
