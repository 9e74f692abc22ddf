"""Only a signal ends the agent, and its own faults never make a GPU unhealthy."""

import asyncio
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

import gpuwarden
from gpuwarden.agent.repairs.code_check import CodeCheck
from gpuwarden.base.errors import ActionError
from gpuwarden.driver.process import Launcher
from gpuwarden.driver.protocol import NvmlConfig, ReadConfig, ReadNow
from gpuwarden.model import catalogue
from gpuwarden.model.sample import Outage, Sample
from gpuwarden.model.selector import EVERYTHING
from rigs.agent import COMMAND, TIMEOUT, open_files, run, wait_for
from rigs.health import healthy, issues, xids

UP = "gpuwarden_source_up"


def breakable(serve, faults, function, *args):
    agent = serve(*args, command=(*faults.command, "serve"), BREAKABLE=function)
    agent.until(lambda scrape: scrape.up(0))
    return agent


@pytest.mark.parametrize(
    ("function", "source"),
    [
        ("gpuwarden.driver.gpu_table.GpuTable.take", "nvml"),
        ("gpuwarden.agent.cycle.Cycle.observe", "cycle"),
        ("gpuwarden.integrations.job_files.source.JobFolder._read", "job_files"),
        ("gpuwarden.repair.automatic.AutoReset.look", "repair"),
    ],
)
def test_a_failing_task_is_logged_once_shown_as_down_and_started_again(
    serve, machine, faults, tmp_path, function, source
):
    machine.create("h100")
    (jobs := tmp_path / "jobs").mkdir()
    (jobs / "0").write_text("17\n")
    agent = breakable(serve, faults, function, "--auto-reset", "--hpc-job-mapping-dir", jobs)
    agent.until(lambda scrape: scrape.find("gpuwarden_owner_info"))
    faults.set("bug", function)
    scrape = agent.until(lambda scrape: scrape.value(UP, source=source) == 0)
    assert issues(scrape) == []
    assert (scrape.value("DCGM_FI_DEV_GPU_TEMP") is None) == (source in ("nvml", "cycle"))
    if source == "job_files":
        assert (
            scrape.find("gpuwarden_owner_info") == scrape.find("gpuwarden_device_allocated") == []
        )
    faults.end("bug")
    (jobs / "0").write_text("18\n")
    agent.until(lambda s: s.find("gpuwarden_owner_info", job_id="18") and healthy(s) == [1])
    assert agent.log.count("has failed and is started again") == 1
    assert agent.stop() == 0


def test_a_task_counts_as_up_again_once_it_has_lasted(monkeypatch):
    from gpuwarden.base import tasks

    monkeypatch.setattr(tasks, "RECOVERED_AFTER", 0.01)
    seen, starts = [], []

    async def work():
        starts.append(None)
        if len(starts) == 1:
            asyncio.current_task().cancel()  # as grpclib does
        await asyncio.sleep(0.1)

    async def scenario():
        async with tasks.Tasks() as group:
            group.changed = lambda: seen.append(list(group.failures()))
            group.supervise("made_up", work)

    asyncio.run(scenario())
    assert (seen, len(starts)) == ([["made_up"], []], 2)


def test_without_threads_it_goes_on_reading_and_saves_later(serve, machine, faults, tmp_path):
    machine.create("h100")
    agent = breakable(serve, faults, "")
    agent.until(lambda scrape: scrape.find("DCGM_FI_DEV_XID_ERRORS"))
    faults.set("no-threads")
    machine.fault("0", "xid=48")
    agent.until(lambda scrape: scrape.find("gpuwarden_xid_errors_total"))
    scrape = agent.until(lambda scrape: scrape.value(UP, source="health_file") == 0)
    assert (scrape.up(0), healthy(scrape)) == (1, [0])
    assert "no thread can be started" in agent.log
    faults.end("no-threads")
    wait_for(lambda: "xid_48" in (tmp_path / "state/health.simulated.json").read_text())


def test_a_link_in_the_hooks_folder_that_cannot_be_examined_is_no_hook(repair_node):
    (repair_node.hooks / "odd").symlink_to("x" * 300)
    agent = repair_node.serve("--auto-reset")
    agent.until(lambda scrape: scrape.find("DCGM_FI_DEV_XID_ERRORS"))
    repair_node.machine.fault("0", "xid=62")
    wait_for(lambda: "the reset of GPU 0 succeeded" in agent.log, lambda: agent.log)
    assert repair_node.run("doctor").returncode != 2


@pytest.mark.parametrize("with_worker", [False, True])
def test_an_xid_outlasts_a_stop_of_the_agent(serve, machine, with_worker):
    machine.create("h100")
    agent = serve()
    agent.until(lambda scrape: scrape.find("DCGM_FI_DEV_XID_ERRORS"))
    stopped = [agent.process.pid, *agent.children() * with_worker]
    try:
        for pid in stopped:
            os.kill(pid, signal.SIGSTOP)
        machine.fault("0", "xid=62")
        time.sleep(5)  # longer than a worker may be silent
    finally:
        for pid in stopped:
            os.kill(pid, signal.SIGCONT)
    scrape = agent.until(lambda scrape: xids(scrape) and scrape.up(0))
    assert (xids(scrape), issues(scrape)) == ({62: 1}, [("xid_62", "reset")])
    assert scrape.value("gpuwarden_source_restarts_total") == 0


def test_the_agents_own_silence_is_no_hang(node):
    node.machine.create("h100")
    node.start()
    node.cycle()
    node.now += 9.9
    node.agent.publish(node.agent.observe())
    assert (node.scrape().up(0), healthy(node.scrape()), issues(node.scrape())) == (0, [], [])


def test_a_gpu_that_the_samples_go_on_lacking_hangs(node):
    node.machine.create("h100*2")
    node.start()
    node.cycle()
    for seconds, expected in ((9.5, []), (0.5, []), (5, [("hung", "reset")])):
        node.now += seconds
        if seconds != 9.5:
            node.agent.take(Sample(node.now, 2, (node.readers[0].read(),)))
        node.agent.publish(node.agent.observe())
        assert (node.scrape().up(1), issues(node.scrape())) == (0, expected)


def test_a_command_larger_than_the_socket_reaches_the_worker_whole(machine):
    machine.create("h100")
    reading = ReadConfig(3600, EVERYTHING, catalogue.ACCOUNTING)

    async def next_report(worker):
        while not getattr(await worker.receive(TIMEOUT), "reports", ()):
            pass

    async def scenario():
        with Launcher(machine.folder).start(NvmlConfig(reading)) as worker:
            await next_report(worker)
            worker.send(ReadNow(("x" * 2**21, machine.describe()["gpus"][0]["uuid"])))
            async with asyncio.timeout(TIMEOUT):
                await next_report(worker)
            assert not worker.is_gone()

    asyncio.run(scenario())


def test_a_release_that_outlasts_any_reset_takes_the_source_down(node):
    node.machine.create("h100")
    node.start(reset_timeout="60s")
    node.cycle()
    for seconds, is_ready in ((0, True), (179, True), (2, False)):
        node.now += seconds
        node.agent.take(Outage("released", is_release=True))
        node.agent.publish(node.agent.observe())
        assert (not node.agent.page.not_ready, healthy(node.scrape())) == (is_ready, [1] * is_ready)


def test_a_commands_failure_reaches_its_user_and_the_log(serve, machine, faults, tmp_path):
    machine.create("h100")
    agent = breakable(serve, faults, function := "gpuwarden.agent.repairs.service.clear_health")
    faults.set("bug", function)
    done = run("health", "clear", 0, GPUWARDEN_STATE_DIR=tmp_path / "state")
    assert (done.returncode, "a made-up fault" in done.stderr) == (2, True)
    assert "a made-up fault" in agent.log


def test_users_who_never_read_their_status_keep_no_descriptor(serve, machine, tmp_path):
    machine.create("h100*16")
    for gpu in range(16):
        for start in range(7):
            machine.add_slice(str(gpu), "1g.10gb", start)
    (jobs := tmp_path / "jobs").mkdir()
    agent = serve("--hpc-job-mapping-dir", jobs, "--interval", "2s")
    scrape = agent.until(lambda scrape: len(scrape.devices()) == 128)
    # So that the reply is larger than the socket's buffer.
    for each in scrape.find("gpuwarden_device_info"):
        if instance := each.labels.get("GPU_I_ID"):
            text = "".join(f"{number:0>250}\n" for number in range(8))
            (jobs / f"{each.labels['gpu']}.{instance}").write_text(text)
    agent.until(lambda scrape: len(scrape.find("gpuwarden_owner_info")) == 112 * 8)

    def open_sockets():
        table = Path(f"/proc/{agent.process.pid}/net/unix").read_text()
        inodes = {line.split()[6] for line in table.splitlines() if line.endswith("/status.sock")}
        files = open_files(agent.process.pid)
        return sum(each.name.rpartition("[")[2][:-1] in inodes for each in files)

    with socket.socket(socket.AF_UNIX) as client:
        client.connect(str(tmp_path / "state/status.sock"))
        client.sendall(b'{"type": "show_status"}\n')
        assert b"refusal" not in client.recv(100, socket.MSG_PEEK)
        wait_for(lambda: open_sockets() == 1)
        assert not client.makefile("rb").read().endswith(b"\n")


def test_a_log_that_nobody_reads_stops_neither_scrapes_nor_the_end(serve, machine, tmp_path):
    machine.create("h100")
    os.mkfifo(pipe := tmp_path / "log")
    with open(os.open(pipe, os.O_RDWR | os.O_NONBLOCK), "r+b", buffering=0) as log:  # noqa: PTH123
        agent = serve(command=("sh", "-c", f'exec "$0" serve "$@" 2>{pipe}', COMMAND))
        (tmp_path / "agent.log").write_bytes(wait_for(lambda: log.read(4096)))
        agent.until(lambda scrape: scrape.find("DCGM_FI_DEV_XID_ERRORS"))
        while log.write(b"x"):
            pass
        machine.fault("0", "xid=48")
        assert healthy(agent.until(issues)) == [0]
        assert agent.stop() == 0


def test_after_an_upgrade_in_place_no_repair_begins(repair_node):
    code = repair_node.folder / "code/gpuwarden"
    shutil.copytree(Path(gpuwarden.__file__).parent, code)
    repair_node.serve(PYTHONPATH=code.parent)

    def upgrade_is_noticed():
        for name in ("repair/runner.py", "doctor/__init__.py"):
            with (code / name).open("a") as file:
                file.write("raise RuntimeError('another release')\n")
        return repair_node.run("reset", 0, "--dry-run").returncode

    wait_for(upgrade_is_noticed)  # the agent reads its own files in the background, after its start
    done = repair_node.run("reset", 0, "--yes")
    assert (done.returncode, "restart the agent" in done.stderr) == (2, True)
    assert (repair_node.gpu()["resets"], repair_node.run("doctor").returncode) == (0, 0)


@pytest.mark.parametrize("has_digest", [False, True])
def test_an_upgrade_before_the_first_digest_is_noticed(tmp_path, monkeypatch, has_digest):
    installed = shutil.copy(gpuwarden.__file__, tmp_path)
    monkeypatch.setattr(gpuwarden, "__file__", installed)
    monkeypatch.setattr(gpuwarden, "INSTALLED_AT", gpuwarden.installed_at())
    check = CodeCheck(clock=None)
    asyncio.run(check())
    os.utime(installed, ns=(0, gpuwarden.INSTALLED_AT + 10**9))
    if has_digest:
        asyncio.run(check.note_installed())
    with pytest.raises(ActionError, match="restart the agent"):
        asyncio.run(check())


def test_a_hook_never_has_the_lock_on_repairs(repair_node):
    """Taking it back would let go of it for a moment, and then wait for whoever was quicker."""
    client = repair_node.client("nvtop")
    repair_node.hook("nvtop", client, f"ls -l /proc/$$/fd >> {repair_node.folder}/files")
    assert repair_node.run("reset", 0, "--yes").returncode == 0
    inherited = (repair_node.folder / "files").read_text()
    assert ("json.hook.lock" in inherited, "json.lock" in inherited) == (True, False)


def test_revoked_device_files_fail_the_liveness_check(serve, machine):
    machine.create("h100*2")
    # Without root's right to open anything.
    agent = serve(command=("unshare", "--user", COMMAND, "serve"))
    agent.until(lambda scrape: scrape.up(0) and scrape.up(1))
    device = machine.folder / f"dev/nvidia{machine.describe()['gpus'][1]['minor']}"
    device.chmod(0)
    wait_for(lambda: agent.status("/health") == 503)
    assert b"restart it" in agent.get("/health")[2]
    machine.fault("1", "lost")  # what NVML says without its files is no evidence
    scrape = agent.until(lambda scrape: scrape.up(1) == 0)
    assert (healthy(scrape), issues(scrape)) == ([1], [])
    device.chmod(0o666)
    wait_for(lambda: agent.status("/health") == 200)


def test_a_gpu_that_the_new_container_was_not_given_is_not_lost(node, caplog):
    node.machine.create("h100*3")
    node.start()
    node.cycle()
    node.machine.fault("2", "hidden")
    node.start()
    scrape = node.cycle()
    assert (scrape.up(2), healthy(scrape), issues(scrape)) == (0, [1, 1], [])
    assert "hidden from the agent" in caplog.text


def test_a_hidden_gpu_is_not_reset_blindly(repair_node):
    repair_node.serve().until(lambda scrape: scrape.up(1))
    repair_node.stop()
    repair_node.machine.fault("1", "hidden")
    repair_node.serve().until(lambda scrape: scrape.up(1) == 0)
    done = repair_node.run("reset", 1, "--yes", "--wait", "1s")
    assert (done.returncode, "hidden from the agent" in done.stderr) == (1, True)
    assert repair_node.journal() == {}


def test_a_gpu_whose_device_file_goes_with_it_is_lost(node):
    node.machine.create("h100*2")
    node.start()
    node.cycle()
    node.machine.fault("1", "lost")
    (node.machine.folder / f"dev/nvidia{node.machine.describe()['gpus'][1]['minor']}").unlink()
    assert issues(node.cycle()) == [("lost", "reboot")]


_SLOW_START = """
import os, signal, time
from gpuwarden.cli import main, serve
serve.SettingsSource = lambda *_: (os.kill(1, signal.SIGTERM), time.sleep(5), os._exit(9))
main.main()
"""


def test_sigterm_ends_a_containers_first_process_while_it_starts():
    namespace = ("unshare", "--map-root-user", "--pid", "--fork")
    done = subprocess.run([*namespace, sys.executable, "-c", _SLOW_START, "serve"], timeout=60)
    assert done.returncode == 128 + signal.SIGTERM
