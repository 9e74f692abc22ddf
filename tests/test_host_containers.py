"""Containers' names from a runtime's socket, and the host's owners in the real commands."""

import json
import os
import pwd

import pytest

from gpuwarden.integrations.host_processes import names, runtime
from rigs.agent import run, wait_for
from rigs.lab import (
    ALICE,
    GIB,
    PASSWD,
    FakeRuntime,
    LabNode,
    container_id,
    host_owners,
    in_docker,
    write_process,
)
from rigs.slurm import write

SHORT = "root/000000000007"


@pytest.fixture
def docker(tmp_path_factory):
    server = FakeRuntime(tmp_path_factory.mktemp("d") / "s")
    server.names[container_id(7)] = "jupyter"
    yield server
    server.close()


@pytest.fixture
def lab(tmp_path, monkeypatch, docker, caplog):
    node = LabNode(tmp_path, monkeypatch)
    node.machine.create("h100")
    node.start(slurm="off", interval="10s", container_runtime_socket=f"unix://{docker.path}")
    node.use(101, 0, in_docker(7), load=0.1)
    yield node
    node.stop_counting()
    assert "Traceback" not in caplog.text


@pytest.fixture
def host(tmp_path, machine):
    """A host with a user and a container on GPU 0."""
    root = tmp_path / "host"
    write(root / "etc/passwd", PASSWD)
    machine.create("h100*2")
    for pid, uid, *cgroup in ((1, 0), (101, ALICE), (102, 0, in_docker(7))):
        write_process(root, pid, uid, *cgroup)
        machine.load("0", 0.2 if pid > 1 else 0, pid, GIB)
    return root


def problem(node):
    return next((e.problem for e in node.agent.snapshot.sources if "container" in e.name), "")


def test_a_container_keeps_its_first_name_and_is_asked_for_once(lab, docker):
    lab.use(102, 0, in_docker(8), load=0.1)
    lab.use(103, 0, "0::/default/task", load=0.1)
    expected = {"root/jupyter", "root/000000000008", "root/task"}
    assert host_owners(lab.run(10)).keys() == expected
    docker.names[container_id(7)] = "renamed"
    assert host_owners(lab.run(int(names.RETRY_PAUSE) + 1)).keys() == expected
    assert docker.requests.count(f"/containers/{container_id(7)}/json") == 1
    assert (len(docker.requests), problem(lab)) == (3, "")


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ((403, b""), "status 403"),
        ((307, b""), "status 307"),
        ((200, b"<html>"), "does not answer as Docker does"),
        ((200, b'{"a":' + b"[" * 100_000), "does not answer as Docker does"),
        ((200, b" " * 2**21), "over 1 MiB"),
        ((200, json.dumps({"Id": container_id(8), "Name": "/other"}).encode()), ""),
        ((200, json.dumps({"Id": container_id(7), "Name": "/a\nb"}).encode()), ""),
        ((200, json.dumps({"Id": container_id(7), "Name": "x" * 200}).encode()), ""),
    ],
    ids=range(8),
)
def test_a_bad_answer_leaves_the_short_id(lab, docker, answer, cause):
    docker.answer = answer
    assert host_owners(lab.run(10)) == {SHORT: 1}
    assert cause in problem(lab)
    assert (bool(problem(lab)), len(docker.requests)) == (bool(cause), 1)


def test_a_runtime_that_comes_late_changes_the_label_once(lab, docker):
    aside = docker.path.rename(docker.path.with_name("aside"))
    assert host_owners(lab.run(10)) == {SHORT: 1}
    assert "No such file or directory" in problem(lab)
    aside.rename(docker.path)
    assert (host_owners(lab.run(31)), problem(lab)) == ({"root/jupyter": 1}, "")
    docker.path.rename(aside)
    assert host_owners(lab.run(31)) == {"root/jupyter": 1}


def test_a_slow_runtime_is_given_up(lab, docker, monkeypatch):
    monkeypatch.setattr(runtime, "NAME_TIMEOUT", 0.05)
    docker.may_answer.clear()
    assert host_owners(lab.run(10)) == {SHORT: 1}
    assert "took over" in problem(lab)


def test_only_a_unix_socket_is_taken():
    done = run("config", "validate", "--container-runtime-socket", "tcp://127.0.0.1:1")
    assert (done.returncode != 0, "not a Unix socket" in done.stdout + done.stderr) == (True, True)


def test_the_agent_goes_on_while_the_runtime_hangs(host, serve, docker):
    docker.may_answer.clear()
    agent = serve("--host-root", host, "--container-runtime-socket", docker.path)
    scrape = agent.until(
        lambda found: found.find("gpuwarden_source_up", source="container_runtime")
    )
    assert host_owners(scrape, "memory_bytes") == {"alice": GIB, SHORT: GIB}


def test_the_commands_on_a_lab_machine(host, machine, tmp_path):
    options = {"GPUWARDEN_SIM": machine.folder, "GPUWARDEN_HOST_ROOT": host}
    options |= {"GPUWARDEN_STATE_DIR": tmp_path / "state"}
    owners = json.loads(run("status", "--json", **options).stdout)["gpus"][0]["owners"]
    assert [each["title"] for each in owners] == ["user alice", "container 000000000007 of root"]
    advice = run("doctor", **options).stdout
    assert "no scheduler was found" in advice
    assert "--container-runtime-socket" in advice
    assert not any(word in advice.lower() for word in ("kube", "slurm"))


def test_a_real_process_gets_its_owner_and_its_record(machine, serve, tmp_path):
    machine.create("h100")
    machine.load("0", 0.5, os.getpid(), GIB)
    user = pwd.getpwuid(os.getuid()).pw_name
    agent = serve()
    agent.until(lambda found: found.find("gpuwarden_owner_info", source="host", user=user))
    options = {"GPUWARDEN_SIM": machine.folder, "GPUWARDEN_STATE_DIR": tmp_path / "state"}
    wait_for(lambda: "running" in run("usage", **options).stdout)
    (record,) = json.loads(run("usage", "--user", user, "--json", **options).stdout)["records"]
    assert (record["owner"]["source"], record["uid"]) == ("host", os.getuid())


def test_dcgm_exporters_container_labels(host, exporter, docker):
    flags = ("-a", "127.0.0.1:0", "--container-runtime-socket", docker.path)
    agent = exporter(*flags, "--container-labels", GPUWARDEN_HOST_ROOT=host)
    scrape = agent.until(lambda found: found.find(container="jupyter") and found.up(1))
    series = scrape.find("DCGM_FI_DEV_GPU_UTIL")
    found = [(each.labels["gpu"], each.labels.get("container"), each.value) for each in series]
    assert found == [("0", None, 40), ("0", "jupyter", 40), ("1", None, 0)]
    agent.stop()

    docker.requests.clear()
    agent = exporter(*flags, GPUWARDEN_HOST_ROOT=host)
    scrape = agent.until(lambda found: found.profiling(gpu="0") == "active")
    assert (scrape.find(source="host"), scrape.find(container="jupyter")) == ([], [])
    assert docker.requests == []
