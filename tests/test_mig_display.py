"""What the commands show of undersized slices and of pending modes."""

import json


def test_an_undersized_slice_is_shown(fast_node):
    fast_node.machine.create("h100")
    fast_node.machine.add_slice("0", "1g.20gb", 0)
    fast_node.machine.add_slice("0", "1g.20gb", 2, like_mig_parted=True)
    fast_node.machine.add_slice("0", "3g.40gb", 4, compute_instances=3)
    fast_node.serve().until(lambda scrape: scrape.up(0) == 1)
    for command in (("status",), ("mig", "show")):
        said = fast_node.run(*command).stdout
        assert said.count("SMs") == said.count("can use only 16 of its 26 SMs") == 1
    slices = json.loads(fast_node.run("status", "--json").stdout)["gpus"][0]["slices"]
    counts = {e["start"]: (e["usable_multiprocessors"], e["multiprocessors"]) for e in slices}
    assert counts == {0: (26, 26), 2: (16, 26), 4: (48, 60)}


def test_one_reboot_of_a_vm_serves_all_of_its_gpus(fast_node):
    fast_node.machine.create("a100-vm*2")
    assert fast_node.run("mig", "apply", 0, 1, "7g.40gb").returncode == 1
    assert fast_node.run("mig", "show").stdout.count("MIG off, on after a reboot") == 2
    fast_node.machine.load_driver()
    assert fast_node.run("mig", "apply", 0, 1, "7g.40gb").returncode == 0
    assert fast_node.layout(0) == fast_node.layout(1) == "7g.40gb@0"
