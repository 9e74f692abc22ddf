"""Reads health states from a scrape, writes XIDs to a kernel log, and restarts agents."""

from gpuwarden.model.control import ClearHealth
from rigs.node import finish


def issues(scrape, **labels):
    found = scrape.find("gpuwarden_health_issue", **labels)
    return [(each.labels["reason"], each.labels["action"]) for each in found]


def node_issues(scrape):
    found = scrape.find("gpuwarden_node_issue")
    return [(each.labels["reason"], each.labels["action"]) for each in found]


def healthy(scrape, **labels):
    return [each.value for each in scrape.find("gpuwarden_device_healthy", **labels)]


def xids(scrape, **labels):
    found = scrape.find("gpuwarden_xid_errors_total", **labels)
    return {int(each.labels["xid"]): each.value for each in found}


def reset_results(scrape):
    found = scrape.find("gpuwarden_resets_total")
    return {each.labels["result"]: each.value for each in found if each.value}


def log_xid(node, gpu, code, *, instance=None, seconds=5, priority=4):
    """Append an XID as the driver prints it, and as /dev/kmsg frames it."""
    place = node.machine.describe()["gpus"][gpu]["pci_bus_id"][4:-2].lower()
    place += "" if instance is None else f" GPU-I:{instance:02} GPU-CI:00"
    position = 100 + len(node.kernel_log.read_text().splitlines())
    with node.kernel_log.open("a") as log:
        log.write(f"{priority},{position},{seconds}000000,-;NVRM: Xid (PCI:{place}): {code}, x\n")


def restart(node, **options):
    """Stop the agent as a signal would, and start another on the simulated machine's own host."""
    if node.agent:
        finish(node.agent.health.save())
        finish(node.agent.history.flush())
    node.start(**{"host_root": None} | options)
    finish(node.agent.history.flush())
    return node.cycle()


def reboot(node, **options):
    node.stop()
    node.machine.reboot()
    return restart(node, **options)


def look(node):
    """Run a cycle after the agent has read the kernel log."""
    node.agent.health.read_kernel_log()
    return node.cycle()


def clear(node, *names):
    return finish(node.agent.repairs.clear(ClearHealth(names))).gpus
