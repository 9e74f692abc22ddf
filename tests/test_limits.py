"""The limits of docs/limits.md: at each the input is taken, and one past it is not."""

import asyncio
import contextlib
import json
import os
import socket
from pathlib import Path

import pytest

from gpuwarden.agent.config_file import read_config
from gpuwarden.agent.options import all_options
from gpuwarden.base import state_files
from gpuwarden.base.errors import InputError
from gpuwarden.base.programs import TooMuchOutputError, run_program
from gpuwarden.base.text_files import read_text
from gpuwarden.base.yaml_files import read_yaml
from gpuwarden.cli.mig_files import read_layouts
from gpuwarden.dcgm_exporter.yaml_config import read_yaml_config
from gpuwarden.health.kernel_log import KernelLog
from gpuwarden.host.processes import HostProcess
from gpuwarden.integrations.slurm.conf_syntax import ConfError, ConfReader
from gpuwarden.integrations.slurm.configuration import gres_order
from gpuwarden.integrations.slurm.gres_detail import parse_grants
from gpuwarden.integrations.slurm.hostlist import expand
from gpuwarden.integrations.slurm.job_records import parse_json, parse_text
from gpuwarden.model.counters_csv import parse_counters
from gpuwarden.model.repairs import JournalState
from gpuwarden.repair.layout_requests import parse_layout
from rigs.agent import run
from rigs.scheduled import unresolved
from rigs.slurm import allocated, jobs, record, write

KIB, MIB = 2**10, 2**20
PARSE = {option.name: option.parse for option in all_options().values()}
LONG = "x" * 20_000
IDLE = ("report", "idle", "--prometheus", "URL")
ROW = "DCGM_FI_DEV_GPU_TEMP,gauge,"


def file(text, name="file"):
    Path(name).write_text(text)
    return Path(name)


def listed(item, count):
    return ",".join(item.format(number) for number in range(count))


def conf(text):
    return ConfReader().lines(file(text))


def padding(size):
    return ("#" * 1023 + "\n") * (size // KIB) + "#" * (size % KIB)


def conf_in_two(size):
    file(padding(8 * MIB), "more")
    return conf("Include more\n" + padding(size - 8 * MIB - 13))


def includes(count):
    file("", "more")
    return conf("Include more\n" * (count - 1))


def nested_includes(depth):
    for number in range(1, depth + 1):
        file(f"Include {number + 1}" if number < depth else "", str(number))
    return conf("Include 1")


def in_lines(count, most, line):
    return "".join(line(min(most, count - done)) + "\n" for done in range(0, count, most))


def gres(node_gres=None, **line):
    return gres_order("n", [{"name": "gpu", **line}], node_gres, {})


def grants(count):
    shares = [min(1000, count - done) for done in range(0, count, 1000)]
    details = {f"n{i}": f"gpu:t{i}:{n}(IDX:1-{n})" for i, n in enumerate(shares)}
    return parse_text(record(1, details))


def resources(size):
    text = record(1, "gpu:1(IDX:0)")
    present = len(text.partition("Socks/Node=")[2].partition("   MinCPUsNode=")[0])
    return parse_text(text.replace("Socks/Node=", "Socks/Node=" + "x" * (size - present)))


def resources_in_json(size):
    details = in_lines(size, 64 * KIB, "x".__mul__).split()
    job = {"job_id": 1, "job_state": "RUNNING", "nodes": f"a[1-{len(details)}]"}
    return parse_json(json.dumps({"jobs": [job | {"gres_detail": details}]}), ["1"])


def journal(size=0, **content):
    text = json.dumps({"version": 1, "boot_id": "first"} | content)
    return state_files.read(file(text.ljust(size)), JournalState, 1)


def parted(devices="all", count=1):
    entry = {"devices": devices, "mig-enabled": True, "mig-devices": {"1g.10gb": count}}
    return read_layouts(file(json.dumps({"version": "v1", "mig-configs": {"a": [entry]}})), None)


def exporter(**metrics):
    return read_yaml_config(file(json.dumps({"version": 2, "metrics": metrics})))


def aliased(size):
    return read_yaml(file(f"[&a {'x' * 2**16}, {'*a,' * 62} {'x' * (size - 63 * 2**16)}]"))


# The limit, what reads an input of a given size, and a part of the refusal.
LIMITS = {
    "text file": (MIB, lambda n: read_text(file("#" * n)), "larger than 1 MiB"),
    "bad rows": (1000, lambda n: parse_counters(ROW + "\nx" * n, "f"), "over 1000 unusable"),
    "help": (4096, lambda n: parse_counters(ROW + "x" * n, "f"), "over 4096 characters"),
    "YAML items": (20_000, lambda n: read_yaml(file(f"[{'a,' * (n - 1)}]")), "20000 items"),
    "YAML items with aliases": (
        100_000,
        lambda n: read_yaml(file(f"[&a [{'a,' * 999}], {'*a,' * 98} {'a,' * (n - 99_001)}]")),
        "aliases",
    ),
    "YAML depth": (32, lambda n: read_yaml(file("[" * n + "]" * n)), "32 levels"),
    "YAML aliases": (4 * MIB, aliased, "aliases"),
    "YAML number": (100, lambda n: read_yaml(file("1" * n)), "over 100 characters"),
    "option": (64 * KIB, lambda n: read_config(file("node-name: " + "x" * n)), "64 KiB"),
    "exporter's value": (64 * KIB, lambda n: exporter(file="x" * n), "64 KiB"),
    "exporter's matches": (
        16 * KIB,
        lambda n: exporter(overrides=[{"match": "x" * n, "window": "1s"}]),
        "16 KiB",
    ),
    "selector items": (1024, lambda n: PARSE["devices"]("g:" + listed("{}", n)), "1024 items"),
    "selector number": (9999, lambda n: PARSE["devices"](f"g:{n}"), "limit is 9999"),
    "duration": (50, lambda n: PARSE["reset-wait"]("1.".ljust(n - 1, "0") + "s"), "not a duration"),
    "interval": (3600, lambda n: PARSE["interval"](str(n)), "more than an hour"),
    "duration's digits": (19, lambda n: PARSE["reset-wait"]("1" * n + "s"), "19 digits"),
    "device's digits": (6, lambda n: PARSE["gres-map"]("1" * n), "not a device"),
    "bare duration": (50, lambda n: PARSE["reset-wait"]("1.".ljust(n, "0")), "50 characters"),
    "node's name": (512, lambda n: PARSE["node-name"]("x" * n), "over 512 characters"),
    "label's name": (512, lambda n: PARSE["host-labels"]("x" * n), "over 512 characters"),
    "labels": (256, lambda n: PARSE["pod-labels"](listed("a{}", n)), "over 256 labels"),
    "count": (256, lambda n: PARSE["replicas"](str(n)), "1 to 256"),
    "port": (65535, lambda n: PARSE["listen"](f":{n}"), "up to 65535"),
    "XID": (999, lambda n: PARSE["xid-actions"](f"{n}=reset"), "1 to 999"),
    "meaning": (256, lambda n: PARSE["xid-actions"]("1=none:" + "x" * n), "up to 256"),
    "gres-map": (1024, lambda n: PARSE["gres-map"](listed("{}", n)), "over 1024 devices"),
    "layout": (64, lambda n: parse_layout(listed("1g.10gb", n)), "over 64 slices"),
    "layout's counts": (64, lambda n: parse_layout(f"1g.10gb*{n}"), "over 64 slices"),
    "mig-parted count": (64, lambda n: parted(count=n), "the count of"),
    "mig-parted list": (256, lambda n: parted(devices=[*range(n)]), "length <= 256"),
    "host names": (100_000, lambda n: expand(f"a[1-{n}]"), "too long"),
    "single host names": (100_000, lambda n: expand("a," * n), "too long"),
    "host name": (256, lambda n: expand("a" * (n - 2) + "[1-10]"), "over 256 characters"),
    "host list": (MIB, lambda n: expand("a".ljust(n)), "longer than 1 MiB"),
    "conf size": (16 * MIB, conf_in_two, "over 16,777,216 bytes"),
    "conf files": (1000, includes, "over 1,000 files"),
    "conf depth": (20, nested_includes, "over 20 deep"),
    "conf line": (MIB, lambda n: conf("x=".ljust(n, "x")), "longer than 1 MiB"),
    "conf settings": (10**6, lambda n: conf(in_lines(n, 10**5, "a=b ".__mul__)), "settings"),
    "gres.conf devices": (1024, lambda n: gres(file=f"/dev/nvidia[1-{n}]"), "too long"),
    "gres.conf lines": (
        1024,
        lambda n: gres_order("n", [{"name": "gpu", "file": "a"}] * n, None, {}),
        "over 1024 GPUs",
    ),
    "gres.conf files": (64, lambda n: gres(multiplefiles=f"a[1-{n}]"), "too long"),
    "node's Gres": (64 * KIB, lambda n: gres("x" * n, file="a"), "64 KiB"),
    "GRES text": (64 * KIB, lambda n: parse_grants("x" * n), "64 KiB"),
    "GRES devices": (1024, lambda n: parse_grants("gpu," * n), "over 1024 devices"),
    "job's nodes": (
        100_000,
        lambda n: parse_text(record(1, {"a[1-50000]": "", f"b[50001-{n}]": ""})),
        "too long",
    ),
    "job's resources": (4 * MIB, resources, "longer than 4 MiB"),
    "job's devices": (100_000, grants, "over 100000 devices"),
    "state size": (16 * MIB, journal, "larger than 16 MiB"),
    "state entries": (2000, lambda n: journal(fences=["a"] * n), "over 2000 entries"),
    "state number": (
        2**32 - 1,
        lambda n: journal(repair={"gpus": [{"index": n}], "step": "wait"}),
        "out of range",
    ),
    "state time": (10**12 - 1, lambda n: journal(attempts={"a": [n]}), "not a valid time"),
    "state text": (8192, lambda n: journal(boot_id="x" * n), "over 8192 characters"),
}


@pytest.mark.parametrize("name", LIMITS)
def test_it_is_taken_at_the_limit_and_refused_past_it(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    limit, read, cause = LIMITS[name]
    read(limit)
    with pytest.raises((InputError, ConfError, ValueError), match=cause):
        read(limit + 1)


def test_a_jobs_resources_in_json_may_have_4_mib():
    assert [len(resources_in_json(size)) for size in (4 * MIB, 4 * MIB + 1)] == [1, 0]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["serve", "--counters", LONG], "cannot read"),
        ([*IDLE, "--since", LONG], "is not a time"),
        ([*IDLE, "--step", LONG], "is not a duration"),
        ([*IDLE, "--label", LONG], "is not NAME=VALUE"),
        ([*IDLE, "--since", "12d", "--step", "1s"], "over 1,000,000 steps"),
        (["sim", "new", LONG], "is not MODEL"),
        (["sim", "fault", 0, LONG], "is not a fault"),
        (["sim", "fault", 0, "xid=13*20001"], "limit is 20000"),
        (["sim", "fault", 0, "fail=nvmlNoSuchCall"], "has no nvmlNoSuchCall"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_commands_refusal_is_short(machine, arguments, cause):
    machine.create("t4")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        done = run(*(url if e == "URL" else e for e in arguments), GPUWARDEN_SIM=machine.folder)
    assert (done.returncode, cause in done.stderr, len(done.stderr) < 700) == (2, True, True)


def test_a_program_may_print_32_mib():
    def printing(size):
        return asyncio.run(run_program(["head", "-c", str(size), "/dev/zero"], os.environ, 60))

    assert len(printing(32 * MIB).text) == 32 * MIB
    with pytest.raises(TooMuchOutputError):
        printing(32 * MIB + 1)


@pytest.mark.parametrize(
    "line",
    ["\n" * 500_001, "NodeName=a[1-100000]\n" * 11, f"NodeName={'a' * 256}\n" * 8193],
    ids=["lines", "names", "lists"],
)
def test_slurm_conf_has_no_limit_on_lines_or_nodes(hpc, line):
    hpc.slurm.conf("slurm.conf", f"{line}NodeName=gpu[1-999999999] Gres=gpu:1")
    hpc.slurm.start(1, record(1, "gpu:2(IDX:0-1)"))
    hpc.start()
    scrape = hpc.cycle()
    assert (jobs(scrape), unresolved(scrape)) == ([("1", "2")], {"no_map": 1})


def test_a_refused_slurm_conf_is_logged_once(hpc, caplog):
    hpc.slurm.conf("slurm.conf", "Include slurm.conf")
    hpc.start()
    hpc.cycle(3)
    assert caplog.text.count("never end") == 1


def test_a_long_account_is_absent_and_hides_no_job():
    for length, expected in ((256, "a" * 256), (257, "")):
        text = record(1, "gpu:1(IDX:0)").replace("Account=(null)", f"Account={'a' * length}")
        found = parse_text(text).allocation
        assert (found.account, found.user) == (expected, "alice")


@pytest.mark.parametrize(
    ("at_limit", "cause"),
    [
        ("".join(f"{n}\n" for n in range(64)), "64 jobs"),
        ("\n".ljust(64 * KIB - 1) + "\n", "64 KiB"),
    ],
    ids=["jobs", "size"],
)
def test_a_job_file_past_a_limit_costs_its_device_alone(hpc, caplog, at_limit, cause):
    write(hpc.folder / "jobs/0", at_limit)
    write(hpc.folder / "jobs/1", at_limit + "x")
    write(hpc.folder / "jobs/2", "a")
    hpc.start(hpc_job_mapping_dir=hpc.folder / "jobs", slurm="off")
    scrape = hpc.cycle()
    expected = [*((job, "0") for job in at_limit.split()), ("a", "2")]
    assert jobs(scrape, "job_files") == sorted(expected)
    assert (allocated(scrape)[1:], unresolved(scrape)) == ([None, 1, 0], {"unknown_name": 1})
    assert f"jobs/1 has over {cause}" in caplog.text


def test_a_job_folder_with_too_many_files_is_an_outage(hpc, caplog):
    for number in range(4096):
        write(hpc.folder / f"jobs/x{number}", "")
    hpc.start(hpc_job_mapping_dir=hpc.folder / "jobs", slurm="off")
    assert allocated(hpc.cycle()) == [0] * 4
    write(hpc.folder / "jobs/0", "a")
    assert allocated(hpc.cycle()) == [None] * 4
    assert "over 4096 files" in caplog.text


@pytest.mark.parametrize("excess", [0, 1, 3])
def test_no_file_of_a_process_is_cut_in_the_middle_of_a_value(tmp_path, excess):
    size = 256 * KIB + excess
    write(tmp_path / "1/environ", "A=b\0" + "\0SLURM_JOB_GPUS=0,1".rjust(size - 4, "x"))
    write(tmp_path / "1/cgroup", "\n0::/slurm/job_1234".rjust(size, "x"))
    process = HostProcess(tmp_path, 1)
    found = process.environ.get("SLURM_JOB_GPUS"), process.origin and process.origin.job
    assert found == ((None, None) if excess else ("0,1", "1234"))
    assert process.environ["A"] == "b"


def test_a_line_that_is_too_long_for_the_kernel_costs_no_other(tmp_path):
    line = "4,1,1,-;NVRM: Xid (PCI:0000:1a:00): {}, "
    sizes = {13: 8192, 31: 8193, 43: 30_000, 79: 0}
    write(tmp_path / "dev/kmsg", "".join(line.format(k).ljust(v) + "\n" for k, v in sizes.items()))
    with contextlib.closing(KernelLog(tmp_path)) as log:
        assert [each.line.code for each in log.read()] == [13, 79]
