"""slurm.conf says how many GPUs the node should have."""

import pytest

from rigs.health import node_issues


@pytest.mark.parametrize("gres_conf", ["AutoDetect=nvml", "Name=gpu File=/dev/nvidia[0-4]"])
def test_fewer_gpus_than_slurm_is_given_make_the_node_unhealthy(hpc, gres_conf):
    hpc.slurm.gres(gres_conf, "gpu:5,shard:20")
    hpc.start()
    scrape = hpc.cycle(2)
    assert node_issues(scrape) == [("too_few_gpus", "reboot")]
    (info,) = scrape.find("gpuwarden_node_issue_info")
    assert info.labels["message"].startswith("4 GPUs were found, but slurm.conf says 5")


@pytest.mark.parametrize(
    ("gres", "has_slices"),
    [("gpu:4,shard:16", False), ("gpu:2", False), ("gpu:1g.10gb:28", False), ("gpu:10", True)],
)
def test_slices_shards_and_spare_gpus_are_no_issue(hpc, gres, has_slices):
    if has_slices:
        hpc.add_slice(0, "1g.10gb", 0)
    hpc.slurm.gres("AutoDetect=nvml", gres)
    hpc.start()
    scrape = hpc.cycle(2)
    assert (node_issues(scrape), scrape.value("gpuwarden_node_healthy")) == ([], 1)
