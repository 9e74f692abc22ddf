"""Cgroup paths, and the other files of a process."""

import re

from fuzz.parser import KIB, Parser, cases, printed, saved
from gpuwarden.host.processes import HostProcess, parse_cgroup
from gpuwarden.integrations.slurm.daemon import DaemonFinder
from gpuwarden.model.owners import Origin
from test_host_owners import test_containers_in_cgroups
from test_slurm_node import NESTED, test_the_job_of_a_cgroup
from test_use import test_cgroups


def cgroup(data: bytes) -> bool:
    text = printed(data)
    found = parse_cgroup(text)
    assert re.fullmatch(r"|[0-9a-f]{32}|[0-9a-f-]{36}", found.pod_uid)
    assert found.pod_uid in text.replace("_", "-")
    assert re.fullmatch(r"|[0-9]{1,10}|s[0-9A-Z]{13}", found.job)
    assert not found.job or re.search(rf"/(job_)?{found.job}(/|$)", text, re.MULTILINE)
    # A workload can name the cgroups below its own.
    below = parse_cgroup(f"{text.rstrip()}/kubepods/pod{'d' * 32}/slurm/uid_0/job_99/x")
    assert not found.pod_uid or below.pod_uid == found.pod_uid
    assert not found.job or below.job == found.job
    return found != Origin()


def process(data: bytes) -> bool:
    """Read a slurmd process whose every file has this text."""
    saved("proc/7/comm", b"slurmd\n")
    saved("proc/7/status", b"Uid:\t0\t0\n" + data)
    for name in ("cmdline", "environ", "cgroup", "stat", "uid_map"):
        proc = saved(f"proc/7/{name}", data).parent.parent
    found, text = HostProcess(proc, 7), printed(data)
    assert found.parent is None or 0 <= found.parent < 10**10
    assert set(found.arguments) <= {"", *text.split("\0")}, "an argument was cut short"
    assert found.cgroups in ("", text)
    if (origin := found.origin_with_user) and origin.host:
        assert origin.host.container_id in text
        assert origin.host.started >= 0
    return DaemonFinder(proc.parent).find(thorough=True) is not None


_PATHS = [*cases(test_cgroups), *cases(test_the_job_of_a_cgroup)]
_FILES = ("slurmd\0-DNgpu1\0--conf\0Gres=gpu:2\0-f\0slurm.conf\0", "PPid:\t1\n", "SLURM_CONF=a\0")
PARSERS = [
    Parser(cgroup, [*_PATHS, *(f"0::/{each.format(7)}" for each in NESTED)], 256 * KIB),
    Parser(process, [*_FILES, *cases(test_containers_in_cgroups)], 300 * KIB),
]
