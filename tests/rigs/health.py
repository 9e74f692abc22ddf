"""Reads health states from a scrape, and writes XIDs to a kernel log."""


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


def log_xid(node, gpu, code, *, instance=None, seconds=5, priority=4):
    """Append an XID as the driver prints it, and as /dev/kmsg frames it."""
    place = node.machine.describe()["gpus"][gpu]["pci_bus_id"][4:-2].lower()
    place += "" if instance is None else f" GPU-I:{instance:02} GPU-CI:00"
    position = 100 + len(node.kernel_log.read_text().splitlines())
    with node.kernel_log.open("a") as log:
        log.write(f"{priority},{position},{seconds}000000,-;NVRM: Xid (PCI:{place}): {code}, x\n")
