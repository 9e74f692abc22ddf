"""Findings about the processes that have the driver open."""

import contextlib
from collections import defaultdict
from functools import partial

from gpuwarden.agent.view import AgentView
from gpuwarden.base.errors import ActionError
from gpuwarden.base.text import first_few
from gpuwarden.base.threads import in_thread
from gpuwarden.host.driver_users import NamedProcess, list_processes
from gpuwarden.host.procfs import may_inspect_others
from gpuwarden.model.diagnosis import Area, Finding, Level
from gpuwarden.repair.clients import sort_users
from gpuwarden.repair.pausing import not_paused, survey
from gpuwarden.repair.programs import list_hooks

_TIMEOUT = 10.0
_MAX_PIDS = 10


async def about_users(view: AgentView) -> list[Finding]:
    """Name the programs that have a GPU open, and those that would block a reset."""
    settings = view.settings
    work = partial(list_processes, settings.host_root, settings.simulation)
    try:
        processes = await in_thread(work, _TIMEOUT)
        hooks = await list_hooks(settings.repair)
    except TimeoutError:
        text = "the agent timed out while listing the node's processes"
        return [Finding(Level.PROBLEM, Area.USERS, text, "see the kernel log, and reboot the node")]
    except OSError as error:
        text = f"the agent cannot list the node's processes: {error.strerror}"
        return [Finding(Level.PROBLEM, Area.USERS, text, "check the agent's limits on processes")]
    except ActionError as error:
        cause, _, remedy = str(error).rpartition("; ")
        return [Finding(Level.PROBLEM, Area.USERS, cause, remedy)]
    devices = view.snapshot.devices
    indexes = {each.gpu.minor: each.gpu.index for each in devices}
    computing = {process.pid for each in devices for process in each.readings.processes or ()}
    users = sort_users(processes, devices, computing, hooks)
    clients = users.clients
    with contextlib.suppress(ActionError):  # the integration's own findings say why
        clients = not_paused(clients, processes, await survey(view.managed_clients))
    blocking = {pid: name for name, pids in clients.items() for pid in pids}
    groups: dict[tuple[str, str], list[int]] = defaultdict(list)
    for each in (each for each in processes if each.minors):
        name = "" if each.pid in computing else blocking.get(each.pid, "")
        groups[_described(each, indexes), "" if name in hooks else name].append(each.pid)
    findings = [_finding(text, client, pids) for (text, client), pids in groups.items()]
    if (pid := view.worker_pid) and view.status.from_agent:
        text = f"the agent's own worker (PID {pid}) has the driver open, and closes it for a reset"
        findings.insert(0, Finding(Level.OK, Area.USERS, text))
    if not (view.sees_all_processes and may_inspect_others()):
        text = "the agent cannot see whether other users or containers have the driver open"
        remedy = "run it as root with CAP_SYS_PTRACE, and give its pod hostPID"
        findings.append(Finding(Level.NOTE, Area.USERS, text, remedy))
    elif not groups:
        findings.append(Finding(Level.OK, Area.USERS, "no other program has a GPU open"))
    return findings


def _described(process: NamedProcess, indexes: dict[int | None, int]) -> str:
    known = sorted(indexes[minor] for minor in process.minors if minor in indexes)
    files = [f"GPU {', '.join(map(str, known))}"] if known else []
    files += [f"/dev/nvidia{minor}" for minor in sorted(process.minors) if minor not in indexes]
    origin = process.origin
    place = f" in job {origin.job}" if origin.job else ""
    place += f" in the pod with UID {origin.pod_uid}" if origin.pod_uid else ""
    return f"{process.name}{place} has {' and '.join(files)} open"


def _finding(text: str, client: str, pids: list[int]) -> Finding:
    """Make the finding for one program. `client` names the hook that a reset would need, if any."""
    text += f" (PID {first_few(pids, _MAX_PIDS)})"
    if not client:
        return Finding(Level.OK, Area.USERS, text)
    remedy = f"it blocks a reset, so stop it first or put a hook named {client} in --hooks-dir"
    return Finding(Level.NOTE, Area.USERS, text, remedy)
