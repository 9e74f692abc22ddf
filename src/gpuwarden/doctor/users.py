"""Who has the driver open."""

from collections import defaultdict
from functools import partial

from gpuwarden.agent.core import Agent
from gpuwarden.base.errors import ActionError
from gpuwarden.base.threads import in_thread
from gpuwarden.host.driver_users import NamedProcess, list_processes
from gpuwarden.host.rights import may_inspect_others
from gpuwarden.model.diagnosis import Area, Finding, Level
from gpuwarden.model.status import NodeStatus
from gpuwarden.repair.clients import sort_users
from gpuwarden.repair.programs import list_hooks

_TIMEOUT = 10.0
_MAX_PIDS = 10


async def about_users(agent: Agent, status: NodeStatus) -> list[Finding]:
    settings = agent.settings
    work = partial(list_processes, settings.host_root, settings.simulation)
    try:
        processes = await in_thread(work, _TIMEOUT)
        hooks = await list_hooks(settings.repair)
    except TimeoutError:
        text = "listing the node's processes hangs"
        return [Finding(Level.PROBLEM, Area.USERS, text, "see the kernel log; reboot the node")]
    except OSError as error:
        text = f"the node's processes cannot be listed: {error.strerror}"
        return [Finding(Level.PROBLEM, Area.USERS, text, "check the agent's limits on processes")]
    except ActionError as error:
        cause, _, remedy = str(error).rpartition("; ")
        return [Finding(Level.PROBLEM, Area.USERS, cause, remedy)]
    devices = agent.cycle.snapshot.devices
    indexes = {each.gpu.minor: each.gpu.index for each in devices}
    computing = {process.pid for each in devices for process in each.readings.processes or ()}
    users = sort_users(processes, devices, computing, hooks)
    in_the_way = {pid: name for name, pids in users.clients.items() for pid in pids}
    groups: dict[tuple[str, str], list[int]] = defaultdict(list)
    for each in (each for each in processes if each.minors):
        name = "" if each.pid in computing else in_the_way.get(each.pid, "")
        groups[_described(each, indexes), "" if name in hooks else name].append(each.pid)
    findings = [_finding(text, client, pids) for (text, client), pids in groups.items()]
    if (pid := agent.supervisor.worker_pid) and status.from_agent:
        text = f"the agent's own worker (PID {pid}) has it open, and lets go for 'gpuwarden reset'"
        findings.insert(0, Finding(Level.OK, Area.USERS, text))
    if not (agent.processes.sees_all and may_inspect_others()):
        text = "processes of other users or containers may have the driver open unseen"
        remedy = "run as root with CAP_SYS_PTRACE, and in a pod with hostPID"
        return [*findings, Finding(Level.NOTE, Area.USERS, text, remedy)]
    return findings + [Finding(Level.OK, Area.USERS, "no other program has a GPU open")] * (
        not groups
    )


def _described(process: NamedProcess, indexes: dict[int | None, int]) -> str:
    known = sorted(indexes[minor] for minor in process.minors if minor in indexes)
    files = [f"GPU {', '.join(map(str, known))}"] * bool(known)
    files += [f"/dev/nvidia{minor}" for minor in sorted(process.minors) if minor not in indexes]
    origin = process.origin
    place = f" in job {origin.job}" * bool(origin.job)
    place += f" in the pod with UID {origin.pod_uid}" * bool(origin.pod_uid)
    return f"{process.name}{place} has {' and '.join(files)} open"


def _finding(text: str, client: str, pids: list[int]) -> Finding:
    """`client` is the name of the hook that it lacks."""
    more = f" and {len(pids) - _MAX_PIDS} more" * (len(pids) > _MAX_PIDS)
    text += f" (PID {', '.join(map(str, pids[:_MAX_PIDS]))}{more})"
    if not client:
        return Finding(Level.OK, Area.USERS, text)
    remedy = f"before a reset, let it end, stop it, or put a hook named {client} in --hooks-dir"
    return Finding(Level.NOTE, Area.USERS, text, remedy)
