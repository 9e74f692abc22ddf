"""What a real controller does with the agent's drain, its reason and its request for a reboot."""

import asyncio
import os
import time

import pytest

from gpuwarden.base.errors import ActionError
from gpuwarden.integrations.slurm.fence import LEFT_DOWN, UNTIL_REBOOT, Drain
from gpuwarden.integrations.slurm.limiter import DrainLimiter
from gpuwarden.integrations.slurm.nodes import Nodes
from gpuwarden.integrations.slurm.programs import Programs
from gpuwarden.integrations.slurm.rebooter import SlurmRebooter
from gpuwarden.integrations.slurm.settings import SlurmSettings
from gpuwarden.model.fencing import Limit, Scope
from gpuwarden.repair.fences import Applied, NoRightsError
from rigs.agent import wait_for
from slurm import HOME, NODE, NODES, REBOOTED

SCOPE = Scope(is_whole_node=True, reason="quarantine: GPU 0 has xid_79")
OURS = f"gpuwarden: {SCOPE.reason}"


def drain_of(node=NODE, conf=HOME / "slurm.conf", folder=None):
    settings = SlurmSettings(
        is_configured=True, host_root=HOME, programs=folder, environ=dict(os.environ)
    )
    programs = Programs(settings)
    programs.slurm_conf = conf
    return Drain(Nodes(programs, lambda: node), time.monotonic)


def test_a_reason_stays_text(slurm):
    text = """quarantine: "a" 'b' [root@2026-01-01T00:00:00] State=DOWN %s $(x) | é \\ : "end\""""
    drain, scope = drain_of(), Scope(is_whole_node=True, reason=text)
    assert asyncio.run(drain.apply(scope)) is Applied.NEW
    stored = "gpuwarden: " + text.replace('"', "'").replace(" :", ":")
    assert slurm.state() == f"idle+drain {stored}"
    listed = asyncio.run(drain.nodes.all())
    assert [(each.name, each.has_gpus) for each in listed] == [(each, True) for each in NODES]
    assert listed[0].reason == asyncio.run(drain.nodes.own()).reason == stored
    asyncio.run(drain.lift())
    assert slurm.state() == "idle none"


def test_the_drain_of_a_reboot_asap_stays_until_that_has_gone(slurm):
    slurm.started(slurm.submit())
    drain = drain_of()
    asyncio.run(drain.apply(SCOPE))
    slurm.run("scontrol", "reboot", "ASAP", NODE)
    asyncio.run(drain.lift())
    assert slurm.state() == f"busy+drain+reboot_requested gpuwarden: {UNTIL_REBOOT}"
    slurm.run("scontrol", "cancel_reboot", NODE)
    asyncio.run(drain.lift())
    assert slurm.state() == "busy none"


def test_a_node_that_slurm_sets_down_stays_down_without_the_agents_reason(slurm):
    drain = drain_of()
    asyncio.run(drain.apply(SCOPE))
    slurm.stop_nodes()
    slurm.boot()
    slurm.until(f"down\\+drain {OURS}$")
    assert asyncio.run(drain.apply(SCOPE)) is Applied.STANDING
    asyncio.run(drain.lift())
    assert slurm.state() == f"down {LEFT_DOWN}"


@pytest.mark.parametrize("reason", [OURS, 'the "fans"'])
def test_withdrawing_a_reboot_keeps_the_drain(slurm, reason):
    slurm.started(slurm.submit())
    slurm.update("DRAIN", f'"{reason}"')
    rebooter = SlurmRebooter(drain_of())
    asyncio.run(rebooter.request("a fault"))
    assert slurm.state().startswith(f"busy+drain+reboot_requested {reason}")
    # The agent's own reason tells even its successor whose request it is.
    asyncio.run((SlurmRebooter(drain_of()) if reason == OURS else rebooter).withdraw())
    assert slurm.state() == f"busy+drain {reason}"

    slurm.run("scontrol", "reboot", NODE)
    asyncio.run(rebooter.request("a fault"))
    asyncio.run(rebooter.withdraw())
    assert slurm.state() == f"busy+drain+reboot_requested {reason}"
    # This is why a withdrawal takes more than one command.
    slurm.run("scontrol", "cancel_reboot", NODE)
    assert slurm.state() == "busy none"


def test_an_operators_drain_survives_the_reboot(slurm):
    slurm.update("DRAIN", "fans")
    drain = drain_of()
    asyncio.run(SlurmRebooter(drain).request("a fault"))
    wait_for(REBOOTED.exists)
    slurm.stop_nodes()
    slurm.boot()
    slurm.until("idle")
    asyncio.run(drain.lift())
    assert slurm.state() == "idle+drain fans : reboot issued"


def test_a_missing_reboot_program_is_named(slurm, tmp_path):
    slurm.update("DRAIN", "fans")
    drain = drain_of(conf=slurm.conf_for(NODE, tmp_path))
    with pytest.raises(ActionError, match="has no RebootProgram; set one"):
        asyncio.run(SlurmRebooter(drain).request("a fault"))


def test_a_user_has_no_rights(slurm, tmp_path):
    for name in ("sinfo", "scontrol"):
        user = "setpriv --reuid=alice --regid=100 --clear-groups"
        (tmp_path / name).write_text(f'#!/bin/sh\nexec {user} {name} "$@"\n')
        (tmp_path / name).chmod(0o755)

    def hold():
        with pytest.raises(NoRightsError, match="as root"):
            asyncio.run(DrainLimiter(drain_of(folder=tmp_path)).hold(Limit(1), SCOPE))

    hold()
    conf = HOME / "slurm.conf"
    before = conf.read_text()
    try:
        conf.write_text(f"{before}PrivateData=nodes\n")
        slurm.run("scontrol", "reconfigure")
        hold()
    finally:
        conf.write_text(before)
        slurm.run("scontrol", "reconfigure")
    assert slurm.state() == "idle none"
