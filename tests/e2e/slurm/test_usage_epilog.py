"""The documented epilog, and what ordinary users see of the usage records."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest

from rigs.agent import COMMAND, run, wait_for
from slurm import HOME, NODE

ROOT = Path(__file__).parents[3]
WORK = HOME / "work"


def install(path, text):
    path.write_text(text)
    path.chmod(0o755)
    return path


def opening_commands(folders):
    """Let every user reach the folders, which may lie in root's home, and nothing else there."""
    stage, closed = "/var/lib/stage", set()
    for folder in folders:
        yield f"mkdir -p {stage}{shlex.quote(str(folder))}"
        yield f"mount --rbind {shlex.quote(str(folder))} {stage}{shlex.quote(str(folder))}"
        closed.update([e for e in reversed(folder.parents) if not e.stat().st_mode & 1][:1])
    for each in closed:
        yield f"mount --rbind {stage}{shlex.quote(str(each))} {shlex.quote(str(each))}"


@pytest.fixture
def as_installed(tmp_path):
    """A prefix that shows one command the program and the state folder at their usual paths."""
    state = tmp_path / "state"
    state.mkdir(mode=0o755)
    needed = (Path(sys.base_prefix), Path(sys.prefix), ROOT / "src")
    lines = (
        "#!/bin/sh -e",
        '[ "$1" = inside ] || exec /usr/bin/unshare --mount "$0" inside "$@"',
        "shift",
        "export PATH=/usr/local/bin:/usr/bin:/bin",
        "umask 022",
        "for each in /var/lib /usr/local/bin; do mount -t tmpfs -o mode=755 tmpfs $each; done",
        f"ln -s {shlex.quote(COMMAND)} /usr/local/bin/gpuwarden",
        "mkdir /var/lib/gpuwarden",
        f"mount --bind {shlex.quote(str(state))} /var/lib/gpuwarden",
        *opening_commands(needed),
        'exec "$@"\n',
    )
    return install(HOME / "as-installed", "\n".join(lines))


@pytest.fixture
def epilog(slurm, machine, as_installed):
    text = re.search(r"```sh\n(#!/bin/sh.*?)```", (ROOT / "docs/usage.md").read_text(), re.S)[1]
    documented = install(HOME / "gpuwarden-epilog", text)
    caller = f"#!/bin/sh\nexport GPUWARDEN_SIM={machine.folder}\n"
    caller += f"exec {as_installed} {documented} 2>>{HOME}/epilog.log\n"
    conf = HOME / "slurm.conf"
    before = conf.read_text()

    def use(text):
        conf.write_text(text)
        slurm.stop_nodes()
        slurm.start_nodes()
        for node in (NODE, "gpu2"):  # it answers once it has started
            slurm.run("srun", "--nodelist", node, "true")

    use(f"{before}Epilog={install(HOME / 'epilog', caller)}\n")
    yield
    slurm.cancel_all()
    use(before)


@pytest.mark.usefixtures("epilog")
def test_a_user_gets_their_summary_when_the_job_ends(slurm, serve, machine, as_installed, tmp_path):
    def usage_of(user, *args):
        switch = ("setpriv", "--reuid", user, "--regid", "100", "--clear-groups")
        command = ("env", f"GPUWARDEN_SIM={machine.folder}", "gpuwarden", "usage", *args)
        return slurm.run(as_installed, *switch, *command, check=False)

    def jobs_of(user, *args):
        records = json.loads(usage_of(user, "--json", *args))["records"]
        return {each["owner"]["job_id"] for each in records}

    def is_measured():
        done = run("usage", "--json", "--job", job, "--state-dir", tmp_path / "state")
        records = json.loads(done.stdout)["records"]
        return len(records) == 2 and all(
            each["measured_gpu_seconds"] > max(6, 0.6 * each["gpu_seconds"]) for each in records
        )

    agent = serve("--interval", "5s")
    agent.until(lambda scrape: scrape.value("gpuwarden_source_up", source="slurm") == 1)
    job = slurm.submit("--gres=gpu:2", "--job-name=train")
    other = slurm.submit("--gres=gpu:1", user="bob")
    pid, minors = slurm.started(job)
    slurm.started(other)
    index = {gpu["minor"]: gpu["index"] for gpu in machine.describe()["gpus"]}
    used, unused = (index[each] for each in minors)
    machine.load(str(used), 0.9, memory=60 * 2**30)
    wait_for(is_measured, lambda: agent.log, 1)
    assert (jobs_of("alice"), jobs_of("bob")) == ({job}, {other})
    assert jobs_of("bob", "--job", job) == set()

    slurm.end(pid)
    summary = WORK / f"slurm-{job}.{NODE}.usage"
    wait_for(
        lambda: summary.exists() and "indings" in summary.read_text(),
        (HOME / "epilog.log").read_text,
    )
    text = summary.read_text()
    assert summary.owner() == "alice"
    assert len(re.findall(rf"(?m)^job {job} +train +alice ", text)) == 2, text
    assert "60.0 GiB" in text
    assert ("running" in text, "bob" in text) == (False, False), text
    assert text.endswith(f"Findings:\n  GPU {unused} was never used.\n"), text

    # Without an agent the file stays closed to users, and the epilog drains no node.
    agent.stop()
    assert "this user may not read" in usage_of("alice")
    slurm.run("scancel", other)
    # sinfo can go on showing a node as busy until something else changes.
    wait_for(lambda: not slurm.run("squeue", "--noheader"), lambda: slurm.run("squeue"))
    assert "drain" not in slurm.state()
    assert "this user may not read" in (HOME / "epilog.log").read_text()
    assert not (WORK / f"slurm-{other}.{NODE}.usage").exists()
