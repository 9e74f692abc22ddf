"""What Slurm's programs print, and its configuration. No program is run."""

import asyncio
import json
import os
import re
from pathlib import Path

from fuzz.parser import MIB, Parser, cases, printed, refused, saved, scratch
from gpuwarden.base.errors import ActionError
from gpuwarden.base.programs import ProgramOutput
from gpuwarden.integrations.slurm import past_jobs
from gpuwarden.integrations.slurm.conf_syntax import ConfError, ConfReader
from gpuwarden.integrations.slurm.configuration import Configuration
from gpuwarden.integrations.slurm.gres_detail import parse_grants
from gpuwarden.integrations.slurm.hostlist import expand
from gpuwarden.integrations.slurm.job_records import (
    JobRecord,
    narrower_name,
    parse_json,
    parse_text,
)
from gpuwarden.integrations.slurm.local_jobs import LocalJobs
from gpuwarden.integrations.slurm.nodes import Nodes
from gpuwarden.integrations.slurm.programs import ProgramError
from gpuwarden.integrations.slurm.reasons import REBOOT_NOTE, OwnReason, parse_own
from gpuwarden.integrations.slurm.settings import SlurmSettings
from gpuwarden.integrations.slurm.state import Grant
from rigs.settings import context_of
from rigs.slurm import CAPTURES, SLURM_CONF, VERSIONS, captured, record
from test_slurm_controller import test_the_notations_for_grants

_LOOP = asyncio.new_event_loop()
_read_anywhere = ConfReader._text


def _read_in_scratch(reader: ConfReader, path: Path) -> str:
    """Read a file, but never one of this machine that a made-up Include line names."""
    if not os.path.normpath(path).startswith(f"{scratch()}/"):
        raise ConfError("it is outside the scratch folder")
    return _read_anywhere(reader, path)


ConfReader._text = _read_in_scratch


class _Printing:
    def __init__(self, data: bytes) -> None:
        self._output = ProgramOutput(0, printed(data), "")

    async def run(self, *_: str, **__: object) -> ProgramOutput:
        return self._output


def _check_grants(grants: tuple[Grant, ...]) -> None:
    assert len(grants) <= 1024
    for grant in grants:
        assert grant.index is None or grant.index >= 0
        assert grant.shards is None or 0 < grant.shards < 2**64


def _check_record(found: JobRecord) -> None:
    assert re.fullmatch(r"[0-9]{1,10}", found.job_id)
    if given := found.allocation:
        assert max(map(len, (given.user, given.account, given.partition))) <= 256
        assert sum(len(nodes) for nodes, _ in given.grants) <= 100_000
        for nodes, grants in given.grants:
            assert nodes
            _check_grants(grants)


def scontrol_job(data: bytes) -> bool:
    text = printed(data)
    assert re.fullmatch(r"(5[_+][0-9]{1,10})?", narrower_name(text, "5") or "")
    try:
        found = parse_text(text)
    except ValueError as error:
        return refused(error)
    _check_record(found)
    if found.allocation and found.allocation.account:
        assert f"Account={found.allocation.account} QOS=" in text, "the account was cut short"
    return True


def squeue_json(data: bytes) -> bool:
    try:
        records = parse_json(printed(data), ["2"])
    except ValueError as error:
        return refused(error)
    for each in records:
        _check_record(each)
        assert not each.allocation or each.allocation.user != "None" or b"None" in data
    return bool(records)


def gres_detail(data: bytes) -> bool:
    try:
        _check_grants(parse_grants(printed(data)))
    except ValueError as error:
        return refused(error)
    return True


def scontrol_node(data: bytes) -> bool:
    try:
        nodes = Nodes(_Printing(data), lambda: "gpu1")
        for node in (*_LOOP.run_until_complete(nodes.all()), _LOOP.run_until_complete(nodes.own())):
            assert node.own is None or node.reason.startswith("gpuwarden:")
    except ActionError as error:
        return refused(error)
    return True


def drain_reason(data: bytes) -> bool:
    """The agent must know its own reason again, or it would drain anew or never resume."""
    written = str(OwnReason(printed(data), (REBOOT_NOTE,)))
    found = parse_own(written)
    assert found
    assert (found.notes, written.isprintable()) == ((REBOOT_NOTE,), True)
    return bool(found.text)


def scontrol_listpids(data: bytes) -> bool:
    settings = SlurmSettings(is_configured=True, host_root=scratch())
    local = LocalJobs(settings, _Printing(data), context_of())
    try:
        jobs = _LOOP.run_until_complete(local._ask_step_daemons())
    except ProgramError as error:
        return refused(error)
    for name, job in jobs.items():
        assert re.fullmatch(r"[0-9]{1,10}", name)
        assert all(0 < pid < 10**10 for pids in job.steps.values() for pid in pids)
    return bool(jobs)


def sacct(data: bytes) -> bool:
    try:
        rows = list(past_jobs.parse_accounting(printed(data), "|"))
    except ProgramError as error:
        return refused(error)
    for run in (runs := past_jobs.join_resized(rows, {"7": (1, 200)})):
        assert re.fullmatch(r"[0-9]{1,10}", run.job_id)
        assert max(map(len, (*run.team, *dict(run.names).values()))) <= 256
        assert 0 <= run.uid < 2**32
        assert 0 <= run.start <= (run.end or run.start) < 2**36
        assert run.node_count > 0
    return bool(runs)


def squeue_ended(data: bytes) -> bool:
    found = _LOOP.run_until_complete(past_jobs.ended_in_queue(_Printing(data), ["gpu1"], 100))
    assert all(re.fullmatch(r"[0-9]{1,10}", job_id) for job_id, _ in found)
    return bool(found)


def hostlist(data: bytes) -> bool:
    try:
        names = expand(printed(data))
    except ValueError as error:
        return refused(error)
    assert len(names) <= 100_000
    assert all(0 < len(name) <= 256 for name in names)
    assert not re.search(r"[\[\],\s]", "".join(names))
    return True


def _configured(slurm: bytes, gres: bytes) -> bool:
    saved("etc/slurm/slurm.conf", slurm)
    saved("etc/slurm/gres.conf", gres)
    saved("etc/slurm/more.conf", b"NodeName=cpu[1-9]\n")
    saved("proc/driver/nvidia-caps/mig-minors", b"gpu0/gi1/access 12\ngpu0/gi1/ci0/access 13\n")
    settings = SlurmSettings(is_configured=True, host_root=scratch(), host_names=("host1",))
    found = Configuration(settings, None)
    order = found.order_of("gpu1")
    assert len(found.node_name or "") <= 256
    assert len(order.entries) <= 1024
    assert len(set(map(id, order.entries))) == len(order.entries), "a device has two indexes"
    assert order.detection or order.count in (None, len(order.entries))
    for problem in filter(None, (found.problem, order.problem)):
        refused(problem)
    return not (found.problem or order.problem)


_NODES = SLURM_CONF.format(gres="gpu:a100:2(S:0),gpu:h100:no_consume:1,shard:8")
_MORE = "ClusterName=more\nInclude %c.conf # x\nNodeName=DEFAULT CPUs=2\nNodeName=n[1-2] \\\n"
_FILES = (
    "NodeName=gpu[1-4] Name=gpu Type=a100 File=/dev/nvidia[1-2]\nName=gpu Type=h100 "
    "MultipleFiles=/dev/nvidia0,/dev/nvidia-caps/nvidia-cap[12-13]\n"
)


def slurm_conf(data: bytes) -> bool:
    return _configured(data, _FILES.encode())


def gres_conf(data: bytes) -> bool:
    return _configured(_NODES.encode(), data)


def _queue(version: str) -> str:
    job = json.loads((CAPTURES / version / "queue.json").read_text())["jobs"][0]
    read = ("job_", "user_", "account", "partition", "nodes", "gres_detail", "step_id")
    return json.dumps({"jobs": [{key: job[key] for key in job if key.startswith(read)}]})


_RECORDS = [captured(version)[name] for version in VERSIONS for name in ("2", "5", "8")]
_RECORDS.append(record(1, {"gpu[1-2]": "gpu:1(IDX:0)", "gpu3": "shard:2(0/4,2/4)"}))
_NODE = "NodeName=gpu1 Arch=x86_64\n   State=IDLE+DRAIN ThreadsPerCore=1\n   Reason=gpuwarden: x\n"
_PAST = (
    "7|5_2|5001|alice|lab|gpu|100|200|2|cpu=2,gres/gpu=4,gres/gpu:a100=4|train|\n"
    "7|7+1|5001|alice|lab|gpu|200|Unknown|1|gres/shard=2|train|\n"
)
PARSERS = [
    Parser(scontrol_job, _RECORDS, 32 * MIB),
    Parser(squeue_json, [*map(_queue, VERSIONS)], 32 * MIB),
    Parser(gres_detail, cases(test_the_notations_for_grants), 32 * MIB),
    Parser(scontrol_node, [_NODE, "idle+drain|gpuwarden: x\n"], 32 * MIB),
    Parser(drain_reason, ['quarantine: GPU 0 "xid_48" : reboot issued'], MIB),
    Parser(scontrol_listpids, ["PID JOBID STEPID\n100 7 batch 0 0\n-1 7 extern 0 0\n"], 32 * MIB),
    Parser(sacct, [_PAST], 32 * MIB),
    Parser(squeue_ended, ["7 100 200\n8 N/A 300\n"], 32 * MIB),
    Parser(hostlist, ("a[08-10,7],b, r[1-2]n[1-2]x", "/dev/nvidia[0-3]"), 32 * MIB),
    Parser(slurm_conf, (_NODES, f'{_MORE} NodeHostname="host[1-2]"\n{_NODES}'), 16 * MIB),
    Parser(gres_conf, (_FILES, "AutoDetect=nvml\nNodeName=gpu1 AutoDetect=nvidia\n"), 16 * MIB),
]
