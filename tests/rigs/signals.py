"""Runs the in-process node on the simulated host, for the checks that judge readings over time."""

import asyncio

from gpuwarden.health.tracker import REPAIR
from rigs.health import issues, node_issues

HOUR = 3600


def start(node, spec, *faults, options=None, age=HOUR, **machine):
    """Make a machine whose driver is `age` seconds old, with faults such as "0 sram"."""
    node.machine.create(spec, age=age, **machine)
    stage(node, *faults)
    node.options = {"host_root": None} | (options or {})
    node.start(**node.options)
    return node.cycle()


def stage(node, *faults):
    for each in faults:
        node.machine.fault(*each.split())


def run(node, seconds, *, each=None):
    """Run for that long, calling `each` with every scrape. Returns the last scrape."""
    for _ in range(round(seconds / node.settings.interval)):
        node.now += node.settings.interval
        node.agent.publish(node.sample())
        if each:
            each(node.scrape())
    return node.scrape()


def found(scrape):
    """List every issue as in "0 sram_threshold replace". The node's begin with "node"."""
    samples = scrape.find("gpuwarden_health_issue", gi=None)
    lines = ["{gpu} {reason} {action}".format_map({"gpu": "?"} | each.labels) for each in samples]
    return lines + [f"node {reason} {action}" for reason, action in node_issues(scrape)]


def stays(node, seconds, expected=()):
    """Require exactly these issues in every cycle."""

    def check(scrape):
        assert found(scrape) == list(expected)

    return run(node, seconds, each=check)


def messages(scrape):
    names = ("gpuwarden_health_issue_info", "gpuwarden_node_issue_info")
    return [each.labels["message"] for name in names for each in scrape.find(name)]


def restart(node):
    asyncio.run(node.agent.health.save())
    node.start(**node.options)


def uuid_of(node, gpu):
    return node.machine.describe()["gpus"][gpu]["uuid"]


def clear(node, gpu=0):
    asyncio.run(node.agent.health.clear(uuid_of(node, gpu)))
    return issues(node.cycle(), gpu=gpu)


def reset(node, gpu, *faults_after):
    """Do to the machine and to the health state what a repair does."""
    health, uuid = node.agent.health, uuid_of(node, gpu)
    health.fence(uuid, REPAIR)
    node.cycle()
    node.stop()
    node.machine.reset(str(gpu))
    stage(node, *faults_after)
    node.replace_worker()
    node.cycle()
    asyncio.run(health.clear(uuid, reset_at=health.wall()))
    health.lift_fence(uuid, REPAIR)
