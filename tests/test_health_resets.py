"""Which issues start an automatic reset, and which stop one."""

from rigs.health import healthy, issues, node_issues


def resets(fast_node):
    return [fast_node.gpu(index)["resets"] for index in (0, 1)]


def read_at(scrape):
    return scrape.value("gpuwarden_device_read_timestamp_seconds", gpu=1, gi=None)


def test_inspect_neither_starts_nor_blocks_a_reset(fast_node):
    rules = "xid_13=inspect,nvswitch_error=inspect"
    agent = fast_node.serve("--auto-reset", "--issue-actions", rules)
    fast_node.machine.log("nvidia-nvswitch0: SXid (PCI:0000:c5:00.0): 20034, Fatal, Link 1")
    fast_node.machine.fault("all", "xid=13")
    agent.until(lambda scrape: issues(scrape, gpu=1) and node_issues(scrape))
    fast_node.machine.fault("0", "xid=62")
    agent.until(lambda scrape: 0 in healthy(scrape))
    fast_node.clock.advance(100)
    scrape = agent.until(lambda scrape: scrape.value("gpuwarden_resets_total", result="success"))
    assert (resets(fast_node), issues(scrape, gpu=1, gi=None)) == ([1, 0], [("xid_13", "inspect")])


def test_no_gpu_is_reset_automatically_while_a_switch_has_failed(fast_node):
    agent = fast_node.serve("--auto-reset")
    fast_node.machine.log("nvidia-nvswitch0: SXid (PCI:0000:c5:00.0): 20034, Fatal, Link 1")
    agent.until(node_issues)
    fast_node.machine.fault("0", "xid=74")
    agent.until(lambda scrape: 0 in healthy(scrape))
    fast_node.clock.advance(100)
    for _ in range(4):  # each cycle outlasts several looks of the automatic reset
        last = read_at(agent.scrape())
        agent.until(lambda scrape, last=last: read_at(scrape) != last)
    assert resets(fast_node) == [0, 0]
    assert "node: cleared nvswitch_error" in fast_node.run("health", "clear", "node").stdout
    agent.until(lambda scrape: scrape.value("gpuwarden_resets_total", result="success"))
    assert resets(fast_node) == [1, 0]
